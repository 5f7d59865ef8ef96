"""Tells whether the command names a `draft_sample_method`. The config says "greedy" either way."""

import functools
from contextvars import ContextVar
from typing import Any

_IS_OPEN = ContextVar("the_kind_of_draft_is_open", default=False)


def leaves_the_kind_of_draft_open() -> bool:
    """Answers for the config being built. One that is not built from arguments keeps its value."""
    return _IS_OPEN.get()


def watch(engine_args: Any) -> None:
    """Wraps the class `EngineArgs`, to note the answer while it builds a config."""
    stock = engine_args.create_engine_config

    @functools.wraps(stock)
    def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = self.speculative_config or {}
        names = ("draft_sample_method", "draft-sample-method")
        before = _IS_OPEN.set(isinstance(given, dict) and given.keys().isdisjoint(names))
        try:
            return stock(self, *args, **kwargs)
        finally:
            _IS_OPEN.reset(before)

    setattr(engine_args, "create_engine_config", create_engine_config)  # noqa: B010
