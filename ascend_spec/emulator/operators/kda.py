"""Emulates Kimi delta attention (GLM-5-Next): a gated delta network with a decay a channel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ascend_spec.emulator.operators.gdn import (
    normalise,
    npu_recurrent_gated_delta_rule,
    prefill_rule,
)
from ascend_spec.emulator.operators.registry import FLA, Fixed, stands_for

_ON = "state_v_first use_qk_l2norm_in_kernel use_gate_in_kernel safe_gate"
_AS_GLM: Fixed = {"layout": ["BSND"], **{name: [True] for name in _ON.split()}}


def _log_decay(gate: Tensor, a_log: Tensor, dt_bias: Tensor, lower_bound: float) -> Tensor:
    biased = gate.float() + dt_bias.view(gate.shape[-2:])
    return lower_bound * (a_log.exp()[:, None] * biased).sigmoid()


@stands_for(
    FLA,
    reads_values=True,
    only={
        **_AS_GLM,
        **{name: [True] for name in ("inplace_final_state", "use_beta_sigmoid_in_kernel")},
        **{name: [False] for name in ("output_final_state", "allow_neg_eigval")},
    },
)
def recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    cu_seqlens: Tensor,
    ssm_state_indices: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    num_accepted_tokens: Tensor | None,
    scale: float,
    lower_bound: float,
) -> tuple[Tensor, None]:
    output = npu_recurrent_gated_delta_rule(
        *(normalise(q[0].float()), normalise(k[0].float()), v[0], state),
        g=_log_decay(g[0], A_log, dt_bias, lower_bound),
        beta=beta[0].float().sigmoid(),
        scale=scale,
        actual_seq_lengths=torch.cat([cu_seqlens[:1], cu_seqlens.diff()]),
        ssm_state_indices=ssm_state_indices,
        num_accepted_tokens=num_accepted_tokens,
    )
    return output[None], None


@stands_for(
    FLA,
    reads_values=True,
    only={**_AS_GLM, "output_final_state": [True], "return_intermediate_states": [False]},
    ignores="chunk_indices disable_recompute",
)
def chunk_kda_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float,  # The host always gives the one that `prefill_rule` takes.
    chunk_size: int,
    *,
    initial_state: Tensor,
    cu_seqlens: Sequence[int],
    A_log: Tensor,
    dt_bias: Tensor,
    lower_bound: float,
) -> tuple[Tensor, Tensor]:
    output, final_state = prefill_rule(
        q=q.float(),
        k=k.float(),
        v=v,
        g=_log_decay(g, A_log, dt_bias, lower_bound),
        beta=beta,
        initial_state=initial_state.mT,
        cu_seqlens=torch.as_tensor(cu_seqlens),
    )
    return output, final_state.mT
