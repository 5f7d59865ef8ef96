"""The stand-ins take torch_npu's arguments, and what they lack raises by name."""

import re
import sys
import zipfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ascend_spec import emulator
from ascend_spec.emulator.operators import attention, inputs, mla

pytestmark = pytest.mark.skipif(not emulator.is_active(), reason="concerns the emulator")


def test_arguments_are_those_of_the_real_schemas():
    from ascend_spec.emulator.operators.registry import STAND_INS, TORCH_NPU

    wheels = list(Path(sys.prefix).glob("reference/torch_npu-*.whl"))
    if not wheels:
        pytest.skip("scripts/test.sh fetches the torch_npu wheel that lists them")
    with zipfile.ZipFile(wheels[0]) as wheel:
        listing = wheel.read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml").decode()
    schemas = {text.partition("(")[0]: text for text in re.findall(r"func: (_?npu_.*)", listing)}

    checked = 0
    for stand_in in STAND_INS:
        if stand_in.owner == TORCH_NPU and stand_in.name in schemas:
            real = torch._C.parse_schema(schemas[stand_in.name]).arguments
            names = ["x" if argument.name == "self" else argument.name for argument in real]
            assert list(stand_in.positional) == names[: len(stand_in.positional)], stand_in.name
            assert stand_in.keywords <= set(names), stand_in.name
            checked += 1
    assert checked > 20


def test_what_is_lacking_raises_by_name():
    import torch_npu

    x = torch.ones(2, 2)
    for call, name in [
        (lambda: torch_npu.npu_mla_prolog_v3(x), "torch_npu.npu_mla_prolog_v3"),
        (lambda: torch_npu.atb.npu_ring_mla(x), "torch_npu.atb.npu_ring_mla"),
        (lambda: torch.ops._C_ascend.mla_preprocess(x), "_C_ascend.mla_preprocess"),
        (lambda: torch_npu.npu_dynamic_quant(x, smooth_scales=x), "quant with smooth_scales"),
    ]:
        with pytest.raises(NotImplementedError, match=f"the NPU emulator has no .*{name}"):
            call()
    assert not hasattr(torch.ops._C_ascend, "mla_preprocess")


# What the writing stand-ins touch and leave is as in the kernels' sources.

ints = partial(torch.tensor, dtype=torch.int32)
custom = torch.ops._C_ascend
TWO_ADAPTERS = torch.tensor([1.0, 2.0]).view(2, 1, 1, 1)


def test_shrinking_overwrites_expanding_adds_and_both_skip_a_token_without_an_adapter():
    x, y, adapters = torch.ones(3, 1), torch.full((3, 1), 7.0), torch.tensor([1, -1, 0])
    custom.bgmv_shrink(x, TWO_ADAPTERS, adapters, y, 0.5)
    assert y.flatten().tolist() == [1, 7, 0.5]
    assert custom.bgmv_expand(x, TWO_ADAPTERS, adapters, y, 0, 1) is y
    assert y.flatten().tolist() == [3, 7, 1.5]
    with pytest.raises(ValueError, match="3 tokens, 3 outputs, 2 adapters"):
        custom.bgmv_shrink(x, TWO_ADAPTERS, adapters[:2], y, 1)


@pytest.mark.parametrize(("lengths", "expected"), [([1, 1], [2, 1, 7]), ([2, 5], [2, 2, 1])])
def test_runs_of_adapters_may_end_before_the_tokens_or_after(lengths, expected):
    x, y = torch.ones(3, 1), torch.full((3, 1), 7.0)
    custom.sgmv_shrink(x, TWO_ADAPTERS, torch.tensor([1, 0]), torch.tensor(lengths), y, 1)
    assert y.flatten().tolist() == expected


def test_an_entry_without_a_slot_raises():
    entries, cache = torch.ones(2, 1, 1), torch.zeros(2, 2, 1, 1)
    with pytest.raises(IndexError, match="2 entries"):
        attention._npu_reshape_and_cache(entries, entries, cache, cache, ints([0]))


@pytest.mark.parametrize("blocks", [[0], [0, -1]])
def test_a_read_of_a_block_that_is_not_there_raises(blocks):
    with pytest.raises((IndexError, RuntimeError), match=r"exceeds|out of"):
        attention.read_pages(torch.zeros(2, 2, 1, 1), ints(blocks), 3, 1, 1)


def test_attention_into_buffers_returns_them():
    import torch_npu

    x, out = torch.ones(1, 1, 2), [torch.zeros(1, 1, 2), torch.zeros(1)]
    lengths = {"actual_seq_lengths": [1], "actual_seq_lengths_kv": [1]}
    output, _ = torch_npu.npu_fused_infer_attention_score.out(
        x, x, x, **lengths, num_key_value_heads=1, scale=1, out=out
    )
    assert output is out[0]
    assert output.equal(x)


def test_a_chunk_of_context_starts_with_its_block():
    cache, out = torch.arange(6.0).view(3, 2, 1, 1), torch.full((3, 1, 1), 7.0)
    table = (ints([[0, 2, 1]]), ints([2]))
    mla.npu_gather_pa_kv_cache(cache, cache, *table, out, out, seq_offset=ints([3]))
    assert out.flatten().tolist() == [4, 5, 7]


def test_the_latent_is_cached_but_returned_only_on_request():
    ones, caches = torch.ones(1, 1, 1, 2), torch.zeros(2, 1, 1, 1, 2)
    args = (torch.ones(1, 1, 1, 4), torch.ones(2), ones, 0 * ones, ints([0]), *caches)
    results = mla.npu_kv_rmsnorm_rope_cache(*args, epsilon=0)
    assert (caches == 1).all()
    assert torch.stack(results[2:]).isnan().all()


def test_only_a_negative_block_is_padding_to_a_scatter():
    x = torch.zeros(2, 2, 1)
    custom.npu_scatter_nd_update_v2(x, ints([[-1, 1], [0, 1]]), torch.ones(2, 1))
    assert x.flatten().tolist() == [0, 1, 0, 0]
    with pytest.raises(IndexError, match="negative offset"):
        custom.npu_scatter_nd_update_v2(x, ints([[1, -1]]), torch.ones(1, 1))


def rotate(query, key, position):
    quarter_turn = torch.tensor([[0.0, 1.0]])
    options = {"rope_dim": 2, "is_neox_style": True, "out_dtype": None}
    return inputs.rotate(query, key, cos_sin_cache=quarter_turn, positions=position, **options)


def test_only_a_contiguous_tensor_is_rotated_in_place():
    query, key = torch.ones(2, 1, 4)[..., :2], torch.ones(2, 1, 2)
    turned, _ = rotate(query, key, ints([0, 0]))
    assert [x[0, 0].tolist() for x in (query, turned, key)] == [[1, 1], [-1, 1], [-1, 1]]


def test_a_negative_position_raises():
    with pytest.raises(IndexError):
        rotate(*torch.ones(2, 1, 1, 2), ints([-1]))


def test_v1_maps_past_a_row_into_the_next_and_past_the_table_to_a_slot_that_raises():
    slots, table = ints([0, 0]), ints([[1], [2]])
    alone = {"TOTAL_CP_WORLD_SIZE": 1, "TOTAL_CP_RANK": 0, "CP_KV_CACHE_INTERLEAVE_SIZE": 1}
    inputs.map_slots(2, 2, ints([0, 1, 2]), ints([5, 5]), table, 1, 4, slots, PAD_ID=-1, **alone)
    assert slots[0] == 9
    with pytest.raises(IndexError):
        attention.write_pages(torch.zeros(3, 4, 1), slots, torch.ones(2, 1))


def test_v2_maps_past_a_row_to_the_null_block():
    tables = SimpleNamespace(
        block_tables=[SimpleNamespace(gpu=ints([[1], [2]]))],
        slot_mappings=ints([[7] * 4]),
        slot_mapping_enabled=[True],
        dcp_sharded=[False],
        block_sizes_tensor=[4],
        cp_interleave=1,
    )
    slots = inputs.compute_slot_mappings(tables, ints([0, -1]), ints([0, 2, 3]), ints([3, 5, 0]), 4)
    assert slots.tolist() == [[7, 1, -1, -1]]


def convolve(tokens, slot, accepted, end=None):
    """The output and the state, of a convolution that gives the input of three tokens ago."""
    state, output = torch.arange(5.0).view(1, 5, 1), torch.full((tokens, 1), -7.0)
    custom.npu_causal_conv1d_custom(
        output,
        10 + torch.arange(float(tokens))[:, None],
        torch.eye(4, 1),
        conv_state=state,
        bias_opt=None,
        query_start_loc_opt=ints([0, end or tokens]),
        cache_indices_opt=ints([slot]),
        initial_state_mode_opt=None,
        num_accepted_tokens_opt=ints([accepted]),
        activation_mode=0,
        pad_slot_id=-1,
        run_mode=1,
    )
    return output.flatten().tolist(), state.flatten().tolist()


@pytest.mark.parametrize(("slot", "end"), [(-1, 1), (-2, 1), (1, 1), (0, 2)])
def test_the_convolution_leaves_a_request_that_is_out_of_range(slot, end):
    assert convolve(1, slot, 1, end) == ([-7], [0, 1, 2, 3, 4])


def test_the_convolution_keeps_within_its_state():
    assert convolve(1, 0, accepted=0) == ([0], [1, 2, 10, 3, 4])
    assert convolve(1, 0, accepted=9) == ([2], [3, 4, 10, 3, 4])
    assert convolve(4, 0, accepted=1) == ([0, 1, 2, 10], [11, 12, 13, 3, 4])


def recur(counts, slots):
    x, state = torch.ones(2, 1, 1), torch.zeros(2, 1, 1, 1)
    layout = {"actual_seq_lengths": ints([0, *counts]), "ssm_state_indices": ints(slots)}
    custom.npu_recurrent_gated_delta_rule(
        x, x, x, state, g=x[:, 0], beta=x[:, 0], scale=1, **layout
    )
    return state.flatten().tolist()


def test_the_recurrence_ends_at_a_request_past_its_tokens():
    assert recur([1, 2], [0, 1]) == [1, 0]


def test_the_recurrence_has_no_slot_for_padding():
    with pytest.raises(IndexError, match="negative slot"):
        recur([1, 1], [0, -1])


def test_a_compressed_entry_without_a_block_is_padding():
    angles = torch.arange(2.0, 22.0)[:, None]
    args = (angles, angles, ints([0, 6]), ints([0]), ints([[3, -1]]), 1, 2, 2, 4, 1)
    cos, sin, slots = custom.compressor_metadata(*args)
    assert slots.tolist() == [[3, 0], [-1, 0], [-1, 0], [-1, 0]]
    assert (cos.flatten().tolist(), sin.flatten().tolist()) == ([2, 1, 1, 1], [2, 0, 0, 0])


def test_the_compressor_leaves_the_null_block():
    states, square, row = torch.zeros(2, 1, 4), torch.ones(2, 2), torch.ones(1, 2)
    layout = {
        "state_block_table": ints([[0, 1]]),
        "cu_seqlens": ints([0, 2]),
        "start_pos": ints([0]),
    }
    sizes = {"rope_head_dim": 2, "cmp_ratio": 2, "coff": 1, "norm_eps": 0}
    custom.compressor(square, square, square, states, square, row[0], row, row, **layout, **sizes)
    assert states.any(2).flatten().tolist() == [False, True]
