"""Lays out a step's grammar masks by row. The host would apply them to a copy on the CPU."""

from collections.abc import Mapping

import numpy as np
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput

from ascend_spec.step.inputs import GrammarMask
from ascend_spec.step.layout import RowLayout


def grammar_mask(
    grammar: GrammarOutput, step: SchedulerOutput, indices: Mapping[str, int], layout: RowLayout
) -> GrammarMask | None:
    """Returns the masks of this batch. The scheduler sends one for each draft, and one more."""
    rows: list[int] = []
    for request_id in grammar.structured_output_request_ids:
        count = 1 + len(step.scheduled_spec_decode_tokens.get(request_id, ()))
        index = indices.get(request_id)
        rows += [-1 if index is None else layout.starts[index] + i for i in range(count)]
    in_batch = np.greater_equal(rows, 0)
    if not in_batch.any():
        return None
    return GrammarMask(np.compress(in_batch, rows), grammar.grammar_bitmask[: len(rows)][in_batch])
