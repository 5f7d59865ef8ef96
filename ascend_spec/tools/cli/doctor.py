"""Defines `ascend-spec doctor`, which checks the set-up."""

import argparse
import copy
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ascend_spec import emulator
from ascend_spec.tools import ToolError, one_line
from ascend_spec.tools.acceptance.prompts import BUILT_IN, read_prompts
from ascend_spec.tools.cli.arguments import add_command, json_object
from ascend_spec.tools.cli.device import missing_device, use_npu_or_emulator
from ascend_spec.tools.cli.output import FAILED, print_report, stdout_to_stderr
from ascend_spec.tools.client import Client
from ascend_spec.tools.doctor import Finding, verdict_of
from ascend_spec.tools.doctor.deployment import check_deployment
from ascend_spec.tools.doctor.serve_command import check_command
from ascend_spec.tools.launch.serve_command import ServeCommand
from ascend_spec.tools.secrecy import Secrets
from ascend_spec.tools.text import printable

FORMAT_VERSION = 1
DEFAULT_VOCAB = 32_000
_TIMEOUT = 30
EXAMPLES = """\
Exit codes: 0; 1 if it found a problem; 2 if it could not run.

examples:
  ascend-spec doctor
  ascend-spec doctor vllm serve MODEL --tensor-parallel-size 8 --speculative-config ...
  ascend-spec doctor --json --url $PREFILL $DECODE    # for a bug report
  ascend-spec doctor launch.sh 0,1 8000    # a script, with its arguments
  ascend-spec doctor --model HuggingFaceTB/SmolLM2-360M-Instruct --speculative-config \\
      '{"method": "draft_model", "model": "HuggingFaceTB/SmolLM2-135M-Instruct"}'
"""


def add_parser(commands: Any) -> None:
    parser = add_command(
        commands, "doctor", "check the installation, a drafter or a command", EXAMPLES
    )
    parser.set_defaults(run=run)
    parser.add_argument("--url", nargs="+", help="each server of a running deployment")
    parser.add_argument("--model", help="the target")
    parser.add_argument("--speculative-config", type=json_object, metavar="JSON")
    parser.add_argument("--additional-config", type=json_object, default={}, metavar="JSON")
    parser.add_argument("--weights", action="store_true", help="load them, and try the drafter")
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="to try it on; the first 16")
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="vllm serve ...",
        help="a command or its script, last: what the plugin would serve, delegate or refuse",
    )


def run(args: argparse.Namespace) -> int:
    if args.url:
        if (
            args.command
            or args.model
            or args.speculative_config
            or args.additional_config
            or args.weights
            or args.prompts
        ):
            raise ToolError(
                "--url checks a running deployment, and takes no other flag but --json."
            )
        clients = [Client(url, _TIMEOUT) for url in args.url]
        emulated = any(emulator.METRIC in client.metrics() for client in clients)
        return _report(args, check_deployment(clients), Secrets(), emulated)
    if (args.model is None) != (args.speculative_config is None):
        raise ToolError("--model and --speculative-config go together.")
    command = ServeCommand.parse(args.command) if args.command else None
    if args.weights and not (command or args.model):
        raise ToolError("--weights needs --model and --speculative-config, or a whole command.")
    if args.prompts and not args.weights:
        raise ToolError("--prompts needs --weights.")
    if command is not None:
        if args.model or args.additional_config:
            raise ToolError("the command has its own model and configs. Give it or them, not both.")
        # It must be read as on a device, and not with the emulator's defaults.
        command.enter_its_environment()
        os.environ["ASCEND_SPEC_HOST_DEFAULTS"] = "1"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    secrets = Secrets(command)
    secrets.shown({"model": args.model, "": [args.speculative_config, args.additional_config]}, "")
    return _report(args, _examine(args, command), secrets, emulator.is_active())


def _report(
    args: argparse.Namespace, found: Iterator[Finding], secrets: Secrets, emulated: bool
) -> int:
    findings: list[Finding] = []
    try:
        with secrets.hiding_errors():
            for finding in found:  # One by one, so that an interruption keeps them.
                findings.append(replace(finding, detail=secrets.hide(finding.detail)))
        findings.append(verdict_of(findings))
    finally:
        if args.json and findings:
            header = {"format_version": FORMAT_VERSION, "emulated": emulated}
            print_report({**header, "findings": list(map(asdict, findings))})
        else:
            for finding in findings:
                print(f"{finding.outcome:9}{finding.topic}: {printable(finding.detail)}")
    return FAILED if any(finding.outcome == "problem" for finding in findings) else 0


def _examine(args: argparse.Namespace, command: ServeCommand | None) -> Iterator[Finding]:
    from ascend_spec.tools.doctor import installation

    versions, vocab = installation.check_versions(), DEFAULT_VOCAB
    has_an_adapter = versions.outcome != "problem"
    no_device = missing_device()
    if has_an_adapter and not no_device:
        use_npu_or_emulator(args)
    yield versions
    yield from installation.check_activation(args.additional_config)
    if no_device:  # Importing the host would fail, and say less.
        yield Finding("problem", "device", no_device)
        return
    with stdout_to_stderr():
        try:
            from ascend_spec.tools.doctor.pairing import check_pairing, read_config

            model, speculative = args.model, args.speculative_config
            if command is not None and has_an_adapter:
                engine_args = command.engine_args()
                model, speculative = engine_args.model, copy.copy(engine_args.speculative_config)
                yield from (Finding("warning", "script", note) for note in command.notes)
                yield from check_command(engine_args)
            if speculative:
                try:
                    yield from check_pairing(model, speculative)
                    vocab = read_config(model).get("vocab_size", vocab)
                except ToolError as error:  # vLLM has more ways to find a model than this check.
                    if command is None:
                        raise
                    yield Finding("warning", "drafter", f"it is not compared: {error}")
            if has_an_adapter:
                yield from installation.check_on_device(vocab)
            if args.weights and has_an_adapter:
                yield _try_the_drafter(args, command)
        except (ImportError, OSError, RuntimeError) as error:
            remedy = "Check that the host runs by itself, with CANN's set_env.sh sourced."
            yield Finding("problem", "host", f"{one_line(error)} {remedy}")


def _try_the_drafter(args: argparse.Namespace, command: ServeCommand | None) -> Finding:
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    from ascend_spec.tools.acceptance.engine import parse_flags
    from ascend_spec.tools.doctor.pairing import check_predictions

    prompts = read_prompts(args.prompts or BUILT_IN)[:16]
    if command is not None:
        return check_predictions(command.engine_args(), prompts)
    flags = ["--model", args.model, "--speculative-config", json.dumps(args.speculative_config)]
    flags += ["--additional-config", json.dumps(args.additional_config), "--enforce-eager"]
    return check_predictions(parse_flags(flags), prompts)
