"""Holds what the engine core has for the frontend until a step's outputs can carry it."""

from collections.abc import Callable

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs

from ascend_spec.hosts.log import RateLimit, logger
from ascend_spec.hosts.messages import EngineStatus, FrontendReport
from ascend_spec.hosts.scheduler.traffic_tally import TrafficTally
from ascend_spec.options import KEY


class Outbox:
    def __init__(self, take_timed: Callable[[], dict[str, list[float]]] = dict) -> None:
        self._take_timed = take_timed
        self._errors: list[tuple[int, EngineCoreOutput]] = []  # With each one's client.
        self._nan_drafts, self.tally = 0, TrafficTally()
        self._status: EngineStatus | None = None
        self._sent_status: EngineStatus | None = None
        self._log = RateLimit(logger.warning, per_minute=1)

    def add(self, client_index: int, error: EngineCoreOutput) -> None:
        self._errors.append((client_index, error))

    def count_nan_drafts(self, count: int) -> None:
        self._nan_drafts += count

    def show(self, status: EngineStatus) -> None:
        self._status = status

    def deliver_with(self, outputs: dict[int, EngineCoreOutputs]) -> None:
        """Adds the errors to a step's outputs, and any news to one of the outputs that it has."""
        count, status = self._nan_drafts, self._status
        carriers = [output for client in outputs.values() for output in client.outputs]
        # A client that reads the counters after its reply must find all of that reply's drafts.
        is_last = any(output.finished for output in carriers)
        drafts, by_source = self.tally.take(is_last) if carriers else ([], [])
        timed = self._take_timed() if drafts or is_last else {}
        if carriers and (count or drafts or timed or status != self._sent_status):
            news = None if status == self._sent_status else status
            engine = status["engine"] if status and (drafts or timed) else ""
            FrontendReport(0, count, news, drafts, engine, by_source, timed).post_in(carriers[0])
            self._nan_drafts, self._sent_status = 0, status
            if count:
                self._log(f"{KEY}: {count} drafts held NaN. Output is exact, but slower.")
        for client_index, error in self._errors:
            outputs.setdefault(client_index, EngineCoreOutputs()).outputs.append(error)
        self._errors.clear()
