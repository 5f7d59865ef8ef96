"""Emulates gated delta networks (Qwen3.5): a short convolution, then a recurrent state a head."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from ascend_spec.emulator.operators.attention import segments
from ascend_spec.emulator.operators.dense import npu_rms_norm, npu_rotary_mul
from ascend_spec.emulator.operators.registry import CUSTOM, FLA, TORCH_NPU, stands_for

_PREFILL = 0
_MOST_TOKENS = 16  # Of one request, in the recurrent kernel.


@stands_for(CUSTOM, reads_values=True)
def npu_causal_conv1d_custom(
    output: Tensor,
    x: Tensor,
    weight: Tensor,  # [taps, channels]
    *,
    conv_state: Tensor,  # [slots, taps - 1 + K, channels]
    bias_opt: Tensor | None,
    query_start_loc_opt: Tensor,
    cache_indices_opt: Tensor,
    initial_state_mode_opt: Tensor | None,
    num_accepted_tokens_opt: Tensor | None,
    activation_mode: int,
    pad_slot_id: int,
    run_mode: int,
) -> Tensor:
    """Writes the causal convolution of `x` to `output`, and updates `conv_state`.

    A step with drafts leaves all its inputs there; the next one skips as many as were accepted.
    A request whose slot or tokens are out of range is skipped, and its rows stay as they were.
    """
    memory, accepted = len(weight) - 1, num_accepted_tokens_opt
    room = conv_state.shape[1]
    for request, tokens in enumerate(segments(query_start_loc_opt[1:])):
        if not tokens.start < tokens.stop <= len(x):
            continue
        slot = int(cache_indices_opt[request].flatten()[0])
        if slot == pad_slot_id or not 0 <= slot < len(conv_state):
            continue
        skipped = 0 if accepted is None else int((accepted[request] - 1).clamp(0, room - memory))
        inputs = torch.cat([conv_state[slot, skipped : skipped + memory], x[tokens]])
        if run_mode == _PREFILL and not (
            initial_state_mode_opt is not None and initial_state_mode_opt[request]
        ):
            inputs[:memory] = 0
        mixed = (inputs.float().unfold(0, memory + 1, 1) * weight.T).sum(-1)
        mixed = mixed if bias_opt is None else mixed + bias_opt
        output[tokens] = silu(mixed) if activation_mode else mixed
        kept = inputs[-memory:] if accepted is None or len(inputs) - 1 > room else inputs[1:]
        conv_state[slot, : len(kept)] = kept
    return output


@stands_for(FLA, reads_values=True, ignores="max_query_len")
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None,
    activation: str | None,
    conv_state_indices: Tensor,
    query_start_loc: Tensor,
    null_block_id: int,
    out: Tensor,
    num_accepted_tokens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
) -> Tensor:
    # The kernel skips the null block's rows, and the host then reads them into that block's state.
    # Zeros keep a run repeatable, where stale memory would leave a NaN there now and then.
    return npu_causal_conv1d_custom(
        out.zero_(),
        x,
        weight,
        conv_state=conv_state,
        bias_opt=bias,
        query_start_loc_opt=query_start_loc,
        cache_indices_opt=conv_state_indices,
        initial_state_mode_opt=has_initial_state,
        num_accepted_tokens_opt=num_accepted_tokens,
        activation_mode=bool(activation),
        pad_slot_id=null_block_id,
        run_mode=has_initial_state is None,
    )


@stands_for(FLA, reads_values=True, ignores="pad_slot_id")
def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor,
    has_initial_state: Tensor,
    activation: str | None,
    null_block_id: int,
    head_num: int = 0,
) -> Tensor:
    """Returns the causal convolution of `x`. With `head_num`, the output has heads first."""
    output = causal_conv1d_update(
        x,
        conv_states,
        weight,
        bias=bias,
        activation=activation,
        conv_state_indices=cache_indices,
        query_start_loc=query_start_loc,
        null_block_id=null_block_id,
        out=torch.empty_like(x),
        has_initial_state=has_initial_state,
    )
    return output.view(len(x), head_num, -1).transpose(0, 1).contiguous() if head_num else output


@stands_for(CUSTOM)
def npu_fused_gdn_gating(
    a_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the logarithm of each head's decay, and its rate of learning."""
    log_decay = -softplus(a.float() + dt_bias) * a_log.float().exp()
    return log_decay.unsqueeze(0), b.sigmoid().unsqueeze(0)


def _scan(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Returns a request's outputs, and its state [heads, value width, key width] at each token."""
    group = value.shape[1] // key.shape[1]
    query, key = (x.float().repeat_interleave(group, dim=1) for x in (query, key))
    outputs, states, state = [], [], state.float()
    for q, k, v, decay, rate in zip(query, key, value, log_decay.exp(), beta, strict=True):
        state = state * decay.view(len(state), 1, -1)  # For a head, or for each key channel.
        surprise = v[..., None] - state @ k[..., None]
        state = state + rate[:, None, None] * surprise * k[:, None]
        outputs.append((state @ q[..., None])[..., 0])
        states.append(state)
    return torch.stack(outputs), states


@stands_for(FLA, "recurrent_gated_delta_rule", reads_values=True)
@stands_for(CUSTOM, reads_values=True)
@stands_for(TORCH_NPU, reads_values=True)
def npu_recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    *,
    g: Tensor,
    beta: Tensor,
    scale: float,
    actual_seq_lengths: Tensor,  # An offset, then each request's count of tokens.
    ssm_state_indices: Tensor,  # Where each token leaves its state: by flat index, or by request.
    num_accepted_tokens: Tensor | None = None,
) -> Tensor:
    """Returns each token's output, and stores its state.

    As in the host's AscendC source, a request that does not fit ends the work with no error.
    """
    output = torch.zeros_like(value)
    _, *spans = segments(actual_seq_lengths.cumsum(0))
    for request, tokens in enumerate(spans):
        if tokens.start < tokens.stop:
            flat = ssm_state_indices.ndim == 1
            slots = (
                ssm_state_indices[tokens.start :] if flat else ssm_state_indices[request]
            ).long()
            last = 0 if num_accepted_tokens is None else int(num_accepted_tokens[request]) - 1
            count = tokens.stop - tokens.start
            if tokens.stop > len(value) or (flat and not 0 <= last < count <= _MOST_TOKENS):
                break
            inputs = (query[tokens] * scale, key[tokens], value[tokens], g[tokens], beta[tokens])
            if min(last, int(slots[last]), *slots[:count].tolist()) < 0:
                raise IndexError("the recurrent kernel skips no negative slot")
            output[tokens], states = _scan(state[slots[last]], *inputs)
            state[slots[:count]] = torch.stack(states).to(state.dtype)
    return output


# The rest take the place of Triton kernels that need triton-ascend.


def normalise(x: Tensor) -> Tensor:
    return (x.float() / (x.float().square().sum(-1, keepdim=True) + 1e-6).sqrt()).to(x.dtype)


def prefill_rule(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,  # [requests, heads, key width, value width]
    cu_seqlens: Tensor,
    **layout: Any,
) -> tuple[Tensor, Tensor]:
    inputs = (normalise(q[0]) * q.shape[-1] ** -0.5, normalise(k[0]), v[0], g[0], beta[0])
    output, final_state = torch.zeros_like(v), initial_state.clone()
    for request, tokens in enumerate(segments(cu_seqlens[1:])):
        if tokens.start < tokens.stop:
            output[0, tokens], states = _scan(final_state[request].mT, *(x[tokens] for x in inputs))
            final_state[request] = states[-1].mT
    return output, final_state


def clear_new_states(states: Tensor, has_initial_state: Tensor) -> None:
    states.masked_fill_(~has_initial_state.bool().view(-1, 1, 1, 1), 0)


def gated_norm(layer: Any, x: Tensor, z: Tensor, out: Tensor | None = None) -> Tensor:
    gate = z.sigmoid() if layer.activation == "sigmoid" else silu(z)
    result = gate * npu_rms_norm(x, layer.weight, layer.eps)[0]
    return result if out is None else out.copy_(result)


def split_gated_attention(
    *,
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin: Tensor,
    num_q_heads: int,
    num_kv_heads: int,
    head_size: int,
    rope_dim: int,
    eps: float,
    **sections: Any,
) -> tuple[Tensor, ...]:
    """Returns the query, key, value and gate of the full-attention layers.

    For text alone, where the three axes of a position are equal.
    """
    heads = qkv.view(len(qkv), -1, head_size)
    gated, key, value = heads.split([2 * num_q_heads, num_kv_heads, num_kv_heads], dim=1)
    halves = cos_sin.view(-1, len(qkv), 1, rope_dim)[0].chunk(2, dim=-1)
    cos, sin = (half.repeat(1, 1, 2) for half in halves)

    def placed(x: Tensor, weight: Tensor) -> Tensor:
        turned, still = npu_rms_norm(x, weight, eps)[0].tensor_split([rope_dim], dim=-1)
        return torch.cat([npu_rotary_mul(turned, cos, sin), still], dim=-1)

    parts = (placed(gated[:, ::2], q_weight), placed(key, k_weight), value, gated[:, 1::2])
    return tuple(part.flatten(1).contiguous() for part in parts)
