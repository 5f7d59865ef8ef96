"""Makes the step's edits from the histories and lists that the host keeps on the device."""

import numpy as np
from torch import Tensor
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.penalties import PenaltiesState
from vllm.v1.worker.gpu.sample.sampler import Sampler

from ascend_spec.hosts.patching import Mixin, inject_mixin, override
from ascend_spec.ops.interface import Edits, Histories
from ascend_spec.sampling.batch import upload
from ascend_spec.step.edit_table import EditTable, completed, rows_to_copy
from ascend_spec.step.inputs import StepInputs


class HostEditor:
    """Leaves penalties to the back end. For a request with more, the host edits a copy."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self._table = sampler, EditTable()
        inject_mixin(sampler.penalties_state, _PenaltiesInPlace)

    def edits(
        self, batch: InputBatch, token_ids: Tensor, positions: Tensor, step: StepInputs, raw: Tensor
    ) -> Edits | None:
        """Returns the step's edits. `token_ids` and `positions` are those of each row's input."""
        slots, penalties = batch.idx_mapping_np, self.sampler.penalties_state
        by_host = self.sampler.needs_logits_processing[slots]
        copied = by_host.nonzero()[0].tolist()
        penalised = {i: int(slots[i]) for i in step.requests.penalised if not by_host[i]}
        if not (copied or penalised):
            return None
        edits = self._table.of(step.requests, step.layout, copied, penalised)
        histories = Histories(penalties.output_bin_counts, penalties.prompt_bin_mask)
        if not copied:
            return completed(edits, histories, None, None)
        (logits, has_nan), rows = rows_to_copy(raw, edits), edits.copied_rows
        copies = self.sampler.apply_sampling_params(
            logits,
            batch.expanded_idx_mapping[rows],
            batch.idx_mapping[upload(copied, raw.device)],
            slots[copied],
            positions[rows],
            token_ids[rows],
            batch.expanded_local_pos[rows],
            np.take(batch.seq_lens_cpu_upper_bound.numpy(), copied),
            skip_top_k_top_p=True,
        )
        return completed(edits, histories if penalised else None, copies.contiguous(), has_nan)


class _PenaltiesInPlace(Mixin):
    """Tells the host that penalties need no copy of the logits. The back end applies them."""

    HOST = PenaltiesState

    @override
    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        super().add_request(req_idx, sampling_params)
        return False
