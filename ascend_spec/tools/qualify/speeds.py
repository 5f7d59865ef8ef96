"""Compares the plugin's speed with the other servers', as far as they are alike."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ascend_spec.tools.acceptance.intervals import Estimate
from ascend_spec.tools.qualify.ratios import ASSUMED_DRIFT, FIGURES, LENGTH, drift, ratio, rounds_at
from ascend_spec.tools.qualify.results import PLAIN, PLUGIN, ROLES, STOCK, Results, Role, named


@dataclass(frozen=True)
class Comparison:
    figures: dict[str, Estimate]  # The plugin's over the other server's.
    leaves_out_drift: bool

    def with_drift(self, name: str) -> Estimate:
        """Returns a ratio whose interval has room for any drift that nothing has measured."""
        value, low, high = self.figures[name]
        factor = ASSUMED_DRIFT if self.leaves_out_drift else 1
        return Estimate(value, low / factor, high * factor)


@dataclass
class Speeds:
    results: Results

    @cached_property
    def comparisons(self) -> dict[tuple[int, Role], Comparison]:
        """Returns those that there are enough rounds for, by concurrency and the other's role."""
        found: dict[tuple[int, Role], Comparison] = {}
        for size in [] if self.differences else self.results.concurrencies:
            rounds = {role: rounds_at(size, self.results.of(role)) for role in ROLES}
            between_starts = drift([*rounds.values()])
            for role in (STOCK, PLAIN):
                if rounds[PLUGIN] and rounds[role]:
                    figures = {
                        name: ratio(
                            figure,
                            rounds[PLUGIN],
                            rounds[role],
                            None if name == LENGTH else between_starts,
                        )
                        for name, figure in FIGURES.items()
                    }
                    sittings = {run.sitting for r in (PLUGIN, role) for run in self.results.of(r)}
                    found[size, role] = Comparison(
                        figures, len(sittings) > 1 and not between_starts
                    )
        return found

    @cached_property
    def differences(self) -> list[str]:
        return list(dict.fromkeys(self._differences()))

    def _differences(self) -> Iterator[str]:
        for ours in self.results.deployments(PLUGIN)[:1]:
            for role in ROLES:
                for theirs in self.results.deployments(role):
                    pairs: dict[str, tuple[object, object]] = {
                        "model": (ours.model, theirs.model),
                        "max_model_len": (ours.max_model_len, theirs.max_model_len),
                        "engines": (len(ours.has_the_plugin), len(theirs.has_the_plugin)),
                        "use of a proxy": (ours.has_a_proxy, theirs.has_a_proxy),
                        "emulation": (ours.emulated, theirs.emulated),
                    }
                    # The stock host cannot look drafts up, so it may have only the passes.
                    if role == PLUGIN or (role == STOCK and theirs.draft_length != ours.passes):
                        pairs["K"] = ours.draft_length, theirs.draft_length
                    if role == PLUGIN:
                        pairs["build"] = ", ".join(ours.builds), ", ".join(theirs.builds)
                    other = "its other measurement" if role == PLUGIN else named(role)
                    for name, (mine, others) in pairs.items():
                        if mine != others:
                            yield f"the plugin and {other} differ in {name}: {mine} and {others}"
