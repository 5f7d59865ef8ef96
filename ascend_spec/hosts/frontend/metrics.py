"""Keeps the plugin's series on `/metrics`."""

from prometheus_client import Counter, Gauge

from ascend_spec.build import VERSION
from ascend_spec.hosts.messages import CAUSES, EngineStatus, FrontendReport
from ascend_spec.ops.interface import Fault
from ascend_spec.options import KEY
from ascend_spec.policy import traffic


class Metrics:
    def __init__(self) -> None:
        failed = Counter(f"{KEY}:failed_requests", "Requests that the sampler ended.", ["cause"])
        self._failed = {fault: failed.labels(fault.name.lower()) for fault in CAUSES}
        self._nan_drafts = Counter(f"{KEY}:nan_drafts", "Drafts that held NaN.")
        self._drafts = Counter(
            traffic.METRIC,
            "Drafts by the tokens accepted of each, or -1 if a grammar left none to verify.",
            ["engine", "kind", "context", "accepted"],
        )
        by_source = ["engine", "source"]
        self._drafted = Counter(traffic.DRAFTED_METRIC, "Draft tokens, by source.", by_source)
        self._accepted = Counter(traffic.ACCEPTED_METRIC, "Those that were accepted.", by_source)
        self._timed = [
            Counter(name, 'Of the steps that "auto" has timed.', ["engine", "shape"])
            for name in traffic.TIMED_METRICS
        ]
        self._setup = _gauge("setup", "How an engine was started.", *traffic.SETUP)
        self._fallback = _gauge("fallback", "1 for a part that an engine does without.", "part")
        self._info = _gauge("info", "What serves.", "version", "rule", "backend")
        self._draft_len = _gauge("draft_len", "Drafts for each request and step.")
        self._lookups = _gauge("lookup_drafts", "How many of those are looked up.")
        self._replaces = _gauge("replaces_drafts", "1 while long matches replace the drafter's.")
        self._sampled = _gauge("sampled_drafts", "1 while drafts are sampled, 0 for argmax.")
        self._time_ratio = _gauge(
            "sampler_time_ratio", "Its time over the host's, at start-up.", "case", "batch_size"
        )
        self._differs = _gauge("engine_differs", "1 for an engine unlike its frontend.", "cause")

    def record(self, report: FrontendReport) -> None:
        self._nan_drafts.inc(report.nan_drafts)
        for *labels, count in report.drafts:
            self._drafts.labels(report.engine, *labels).inc(count)
        for source, drafted, accepted in report.by_source:
            self._drafted.labels(report.engine, source).inc(drafted)
            self._accepted.labels(report.engine, source).inc(accepted)
        for shape, amounts in report.timed.items():
            for counter, amount in zip(self._timed, amounts, strict=True):
                counter.labels(report.engine, shape).inc(amount)
        if report.fault:
            self._failed[Fault(report.fault)].inc()
        if report.status:
            self.show(report.status)

    def show_difference(self, engine: str, cause: str) -> None:
        self._differs.labels(engine, cause).set(1)

    def show(self, status: EngineStatus) -> None:
        engine = status["engine"]
        self._info.labels(engine, VERSION, status["rule"], status["backend"]).set(1)
        self._draft_len.labels(engine).set(status["draft_len"])
        # During an upgrade, an engine of an earlier build may say less.
        self._lookups.labels(engine).set(status.get("lookup_drafts", 0))
        self._replaces.labels(engine).set(status.get("replaces_drafts", False))
        self._setup.labels(
            engine, *(status.get("setup", {}).get(n, "") for n in traffic.SETUP)
        ).set(1)
        for part in status.get("fallbacks", ()):
            self._fallback.labels(engine, part).set(1)
        self._sampled.labels(engine).set(status["sampled_drafts"])
        for case, ratios in status["time_ratios"].items():
            for batch_size, ratio in ratios.items():
                self._time_ratio.labels(engine, case, batch_size).set(ratio)


def _gauge(name: str, meaning: str, *labels: str) -> Gauge:
    # Of several API servers, any one may get an engine's report.
    return Gauge(f"{KEY}:{name}", meaning, ["engine", *labels], multiprocess_mode="mostrecent")
