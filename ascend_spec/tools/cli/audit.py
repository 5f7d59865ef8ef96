"""Defines `ascend-spec audit`, which tests whether speculation is lossless."""

import argparse
import os
from typing import Any

from ascend_spec import emulator
from ascend_spec.tools import ToolError, one_line
from ascend_spec.tools.audit.findings import Findings
from ascend_spec.tools.cli.arguments import add_command, json_object, number
from ascend_spec.tools.cli.device import use_npu_or_emulator
from ascend_spec.tools.cli.output import FAILED, UNDECIDED, print_report, stdout_to_stderr

EXAMPLES = """\
A server's API key is read from VLLM_API_KEY or OPENAI_API_KEY.
Exit codes: 0 unbiased, 1 biased, 3 inconclusive; 2 if it could not run.

examples:
  ascend-spec audit
  ascend-spec audit --speculative-config '{"draft_sample_method": "probabilistic"}' \\
      --additional-config '{"ascend_spec": {"verification": "block"}}'
  ASCEND_SPEC=0 ascend-spec audit
  ascend-spec audit --url http://127.0.0.1:8000
"""


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "audit", "test that sampling is unbiased", EXAMPLES)
    parser.set_defaults(run=run)
    parser.add_argument(
        "--sensitivity",
        type=number(float, 1e-6, 1),
        default=Findings.sensitivity,
        metavar="BIAS",
        help="a run that cannot see a bias this small is inconclusive; default: %(default)s",
    )
    add = parser.add_argument_group("this installation").add_argument
    add("--speculative-config", type=json_object, default={}, metavar="JSON")
    add("--additional-config", type=json_object, default={}, metavar="JSON")
    add("--seconds", type=number(float, 0), default=12, help="time to sample for; default: 12")
    add = parser.add_argument_group("a running server").add_argument
    add("--url", help="its address, or PROXY_URL,DECODE_NODE_URL")
    add("--model", help="the name of the served model; default: the first")
    add("--tokens", type=number(int, 1), default=5000, metavar="N", help="default: 5000")
    add("--concurrency", type=number(int, 1), default=16, metavar="N", help="default: 16")
    add("--timeout", type=number(float, 0.001), default=300, metavar="S", help="default: 300")


def run(args: argparse.Namespace) -> int:
    if args.url and (args.speculative_config or args.additional_config):
        raise ToolError("a running server has its own configs. Give them or --url, not both.")
    if args.model and not args.url:
        raise ToolError("--model needs --url: a local audit brings a model whose answers it knows.")
    findings = Findings("", sensitivity=args.sensitivity)
    try:
        _audit(args, findings)
    except ToolError:
        raise
    except Exception as error:  # Exit code 1 must only ever mean bias.
        raise ToolError(f"the audit could not run: {one_line(error)}") from error
    finally:
        if findings.checks:
            print_report(findings.to_json() if args.json else findings.render())
    return {"unbiased": 0, "biased": FAILED}.get(findings.verdict, UNDECIDED)


def _audit(args: argparse.Namespace, findings: Findings) -> None:
    if args.url:
        from ascend_spec.tools.acceptance.server import ServerSource
        from ascend_spec.tools.audit.remote import audit_server
        from ascend_spec.tools.client import Client

        client = Client(args.url, args.timeout, args.model)
        if lacking := ServerSource(client).snapshot().lacking_the_plugin:
            findings.notes.append(f"These run without the plugin: {'; '.join(lacking)}.")
        audit_server(findings, client, args.tokens, args.concurrency)
        return
    use_npu_or_emulator(args)
    findings.emulated = emulator.is_active()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The audit looks at the worker's sampler.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    with stdout_to_stderr():
        from ascend_spec.tools.audit.local import audit_installation

        audit_installation(findings, args.speculative_config, args.additional_config, args.seconds)
