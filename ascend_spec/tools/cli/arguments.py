"""Defines the arguments and the types of argument that the subcommands share."""

import argparse
import json
import math
from collections.abc import Callable
from typing import Any, TypeVar

Number = TypeVar("Number", int, float)


def add_command(
    commands: Any, name: str, summary: str, examples: str, has_report: bool = True
) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=examples,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    if has_report:
        parser.add_argument("--json", action="store_true", help="print only JSON on stdout")
    return parser


def number(kind: type[Number], low: float, high: float = math.inf) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        try:
            if low <= (value := kind(text)) <= high and math.isfinite(value):
                return value
        except ValueError:
            pass
        limit = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        noun = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"expected {noun} {limit}, got {text!r}")

    return parse


def listed(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [parse(item.strip()) for item in text.split(",")]


def json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from error
    except RecursionError as error:
        raise argparse.ArgumentTypeError("the JSON is nested too deeply") from error
    raise argparse.ArgumentTypeError("expected a JSON object")
