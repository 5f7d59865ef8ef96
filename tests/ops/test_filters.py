"""Every way to find the threshold keeps exactly the tokens that the definition keeps."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ascend_spec.ops.interface import Hints
from ascend_spec.ops.noise import TILE
from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.ops.torch_backend.rows import RowParams
from ascend_spec.ops.torch_backend.stats import _weigh
from ascend_spec.trial.warmup import draw_drafts
from tests.support.reference import distribution
from tests.support.rows import ROW_KINDS, make_rows
from tests.support.simulation import DTYPES, logs, make_batch


def summarised(backend, logits, **params):
    """Returns the distribution that the back end's summary stands for."""
    batch = make_batch(len(logits), **params)
    max_logit, threshold, sum_exp = (
        backend.summarise(logits[:, None], batch)[:, 0].double().split(1, dim=1)
    )
    x = logits.double()
    weight = torch.where(x >= max_logit, 1.0, ((x - max_logit) / batch.temperature[:, None]).exp())
    return weight * (x >= threshold) / sum_exp


@given(
    kind=st.sampled_from(ROW_KINDS),
    vocab=st.sampled_from([1, 5, 128, 129, 1000, 9001]),
    dtype=st.sampled_from(DTYPES),
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([0.3, 1.0, 2.5]),
    top_k=st.tuples(*[st.one_of(st.integers(0, 12), st.integers(0, 10_000))] * 2),
    top_p=st.sampled_from([1.0, 0.013, 0.517, 0.951]),
    min_p=st.sampled_from([0.0, 0.0, 0.021, 0.37, 1.0]),
)
def test_matches_the_definition(
    backend, kind, vocab, dtype, seed, temperature, top_k, top_p, min_p
):
    params = {"temperature": temperature, "top_p": top_p, "min_p": min_p}
    logits = make_rows(kind, 2, vocab, seed).to(dtype)
    found = summarised(backend, logits, top_k=list(top_k), **params)
    for row, k, actual in zip(logits, top_k, found, strict=True):
        expected = distribution(row, top_k=k, **params)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("params", [{"top_k": 2}, {"top_p": 0.3}, {"top_k": 2, "top_p": 0.5}])
def test_ties_are_kept_in_every_tile(backend, dtype, params):
    logits = torch.full((1, 9000), -20.0, dtype=dtype)
    logits[0, 5::400], logits[0, 7] = 0, 1
    kept = summarised(backend, logits, **params)[0]
    assert (kept > 0).equal(logits[0] >= 0)
    assert kept.sum() == pytest.approx(1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("max_logit", [-3, 20])
def test_a_flat_tail_that_top_p_only_just_reaches(backend, dtype, max_logit):
    """The threshold lies as low as it can, behind more values than a walk takes."""
    logits = torch.full((1, 9001), max_logit - 6.0)
    logits[0, :9000:45] = max_logit - torch.linspace(0, 4, 200)
    logits[0, 1:9000:180] = max_logit - 1
    logits = logits.to(dtype)
    head = float(distribution(logits[0])[logits[0] > max_logit - 6].sum())
    for top_p, kept in ((head + 1e-5, 9001), (head - 1e-5, 250)):
        assert summarised(backend, logits, top_p=top_p).count_nonzero() == kept


@pytest.mark.parametrize("kind", ROW_KINDS)
@pytest.mark.parametrize("top_p", [1.0, 0.813])
def test_a_small_top_k_leaves_each_tile_its_mass(kind, top_p):
    """Draws use the tiles' masses, which the torch back end builds from the k values alone."""
    logits, top_k = make_rows(kind, 3, 9001, seed=0).bfloat16(), [1, 6, 17]
    batch = make_batch(3, temperature=2.0, top_k=top_k, top_p=top_p)
    _, _, masses, _ = _weigh(logits, RowParams.of(batch))
    shares = (masses / masses.sum(1, keepdim=True)).double()
    for row, k, actual in zip(logits, top_k, shares, strict=True):
        tiles = distribution(row, 2.0, k, top_p).split(TILE)
        expected = torch.stack([tile.sum() for tile in tiles])
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-9)


def test_top_p_applies_to_what_top_k_kept(backend):
    kept = summarised(backend, logs(0.4, 0.25, 0.2, 0.15)[None], top_k=2, top_p=0.6)
    assert kept.tolist() == [[1, 0, 0, 0]]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_two_zeros_tie(backend, dtype):
    logits = torch.full((1, 9000), -9.0, dtype=dtype)
    logits[0, 3], logits[0, 4000] = 0.0, -0.0
    for params in ({"top_k": 1}, {"top_p": 0.1}):
        assert summarised(backend, logits, **params)[0, [3, 4000]].tolist() == [0.5, 0.5]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_row_whose_two_thresholds_both_lie_deep(backend, dtype):
    """The row's values span zero, where floats are densest."""
    logits, params = make_rows("normal", 1, 9001, 0).to(dtype) / 8, {"top_k": 6000, "top_p": 0.951}
    found = summarised(backend, logits, **params)[0]
    torch.testing.assert_close(found, distribution(logits[0], **params), rtol=1e-4, atol=1e-9)


def drawn(backend, logits, **params):
    drafts, q = draw_drafts(backend, logits[:, None], make_batch(len(logits), **params))
    return drafts, q.summaries[q.slots]


def test_a_draft_skips_only_a_costly_filter(triton):
    """The draft's summary describes the distribution that it was really drawn from."""
    logits = torch.cat([make_rows("peaked", 1, 9001, 0), make_rows("normal", 1, 9001, 0) / 8] * 2)
    hints = Hints(may_skip_filter=torch.tensor([1, 1, 0, 0]))
    expected = drawn(TorchBackend(), logits, top_p=0.9)
    found = drawn(triton, logits, top_p=0.9, hints=hints)
    for actual, right, skipped in zip(found, expected, drawn(TorchBackend(), logits), strict=True):
        right[1] = skipped[1]
        torch.testing.assert_close(actual, right)


def test_on_the_torch_back_end_a_min_p_stands_in_for_a_drafts_top_p():
    logits, hints = make_rows("normal", 4, 9001, 0), Hints(may_skip_filter=True)
    found = drawn(TorchBackend(), logits, top_p=[0.5, 0.5, 1, 1], min_p=[0, 0.3] * 2, hints=hints)
    torch.testing.assert_close(found, drawn(TorchBackend(), logits, min_p=[0.1, 0.3, 0, 0.3]))


@pytest.mark.parametrize(
    ("vocab", "top_k", "most"), [(9001, [1, 0, 900, 2], None), (300, [1, 5, 50, 2], 50)]
)
def test_on_the_torch_back_end_a_draft_keeps_its_top_k(vocab, top_k, most):
    logits, hints = make_rows("normal", 4, vocab, 0), Hints(may_skip_filter=True, max_top_k=most)
    found = drawn(TorchBackend(), logits, top_k=top_k, hints=hints)
    torch.testing.assert_close(found, drawn(TorchBackend(), logits, top_k=top_k))
