"""Checks a running deployment, from what its engines say on `/metrics`."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from ascend_spec.policy.fallbacks import MEANINGS
from ascend_spec.tools import ToolError
from ascend_spec.tools.acceptance.metrics import PluginState, Snapshot
from ascend_spec.tools.acceptance.server import ServerSource
from ascend_spec.tools.client import Client
from ascend_spec.tools.doctor import Finding

_NAMED = 8  # Engines in one finding.


def check_deployment(clients: Sequence[Client]) -> Iterator[Finding]:
    servers = {server.address: server for client in clients for server in client.servers}
    snapshots = {name: ServerSource(server).snapshot() for name, server in servers.items()}
    for first in (client for client in clients if client.behind):
        with suppress(ToolError):  # A proxy has no counters. If it has, it is a server too.
            if (snapshot := Snapshot.parse(first.own_metrics())).plugins:
                servers[first.address], snapshots[first.address] = first, snapshot
    for name, snapshot in snapshots.items():
        if not snapshot.plugins:
            raise ToolError(f"{name} has no counters. Start it without --disable-log-stats.")
        if not any(snapshot.has_the_plugin.values()) and servers[name].may_hide_the_plugin:
            raise ToolError(
                f"it cannot tell whether {name} has the plugin, as it may have vLLM's Rust "
                "frontend, which does not show that. See each engine's start-up summary."
            )
    whole = Snapshot.of_servers(snapshots)
    ours = {name: state for name, state in whole.plugins.items() if state.setup}
    if lacking := [name for name in whole.plugins if name not in ours]:
        remedy = "Its log says why. Install the plugin on that node, and leave ASCEND_SPEC unset."
        yield Finding("problem", "plugin", f"it is off in {_listed(lacking)}. {remedy}")
    else:
        yield Finding("ok", "plugin", f"it is on in every engine, of {len(ours)}")
    if ours:
        yield from _of_the_plugin(ours)


def _of_the_plugin(engines: Mapping[str, PluginState]) -> Iterator[Finding]:
    def groups(describe: Callable[[dict[str, str]], str]) -> list[str]:
        """Returns each description, with the engines that have it if those are not all."""
        found = defaultdict(list)
        for name, state in engines.items():
            found[describe(defaultdict(lambda: "unknown", state.setup))].append(name)
        return [
            f"{text} in {_listed(own)}" if len(found) > 1 else text for text, own in found.items()
        ]

    builds = groups(lambda setup: f"{setup.get('build') or setup['version']} on {setup['host']}")
    unlike = [name for name, state in engines.items() if state.is_another_build]
    if builds[1:] or unlike:
        text = "; ".join(
            [*builds, *([f"another in the frontend of {_listed(unlike)}"] * bool(unlike))]
        )
        yield Finding("problem", "build", f"{text}. Install one build on every node.")
    else:
        yield Finding("ok", "build", builds[0])
    backends = groups(lambda setup: f"{setup['backend']}, under the rule {setup['rule']}")
    yield Finding("warning" if backends[1:] else "ok", "back end", "; ".join(backends))
    # Prefill and decode nodes draft differently by design.
    drafts = groups("{0[method]}, at most {0[passes]} passes, schedule {0[schedule]}".format)
    yield Finding("ok", "drafts", "; ".join(drafts))
    fallen = {
        meaning: names
        for part, meaning in MEANINGS.items()
        if (names := [name for name, state in engines.items() if part in state.fallbacks])
    }
    for meaning, names in fallen.items():
        yield Finding("warning", "fallback", f"in {_listed(names)}, {meaning}. Its log says more.")
    if not fallen and all("build" in state.setup for state in engines.values()):
        yield Finding("ok", "fallback", "nothing fell back")


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED} more" if names[_NAMED:] else ""
    return " and ".join(names[:_NAMED]) + more
