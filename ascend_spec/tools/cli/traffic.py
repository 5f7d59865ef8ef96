"""Defines the flags that say what to send, which `acceptance`, `tune` and `qualify` share."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ascend_spec.tools.acceptance.prompts import BUILT_IN, Prompt, digest, mixed, read_prompts
from ascend_spec.tools.cli.arguments import number

SAMPLING_FLAGS = ("temperature", "top_p", "top_k", "max_tokens")
_MAX_TOKENS = 128


def add_traffic_flags(add: Callable[..., Any], temperature: float | None) -> None:
    """Without a `temperature`, the default is the server's."""
    default = "the server's" if temperature is None else f"{temperature:g}"
    add("--prompts", type=Path, metavar="FILE", help="JSON Lines, JSON, CSV or text")
    add("--encoding", metavar="NAME", help="of the files, if not UTF-8, UTF-16, GBK or cp1252")
    add("--num-prompts", type=number(int, 1), metavar="N", help="a sample across categories")
    add("--seed", type=number(int, 0, 2**32 - 1), metavar="N", help="of that sample; default: 0")
    own = "default: a record's own, or"
    add("--temperature", type=number(float, 0), metavar="T", help=f"{own} {default}")
    add("--top-p", type=number(float, 1e-6, 1), metavar="P")
    add("--top-k", type=number(int, 0), metavar="K")
    add("--max-tokens", type=number(int, 1), metavar="N", help=f"{own} {_MAX_TOKENS}")


def prompts_of(
    args: argparse.Namespace, temperature: float | None, note: Callable[[str], None]
) -> tuple[list[Prompt], dict[str, Any]]:
    """Returns the prompts, each with all its sampling parameters, and the settings to record."""

    def choose(categories: list[str]) -> list[int]:
        return mixed(categories, args.seed or 0)[: args.num_prompts]

    sample = read_prompts(args.prompts or BUILT_IN, args.encoding, note, choose)
    given = {name: value for name in SAMPLING_FLAGS if (value := getattr(args, name)) is not None}
    defaults = {} if temperature is None else {"temperature": temperature}
    defaults["max_tokens"] = _MAX_TOKENS
    prompts = [replace(prompt, sampling=defaults | prompt.sampling | given) for prompt in sample]
    settings: dict[str, Any] = {"prompts": digest(sample)}
    for name in SAMPLING_FLAGS:
        if (values := {prompt.sampling.get(name) for prompt in prompts}) != {None}:
            settings[name] = values.pop() if len(values) == 1 else "each record's own"
    return prompts, settings


def seed_flags(args: argparse.Namespace) -> list[str]:
    return [] if args.seed is None else ["--seed", str(args.seed)]
