"""Both back ends give the tokens of `ops/reference.py`, which is itself exact."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ascend_spec import sample_draft, verify
from ascend_spec.ops import reference
from tests.support.reference import chain, distribution, fits
from tests.support.rows import ROW_KINDS, make_rows
from tests.support.simulation import DTYPES, METHODS, make_batch

SIZE = 3


def both_ways(backend, target, draft, method, sampled, seed, position, **params):
    """Returns each request's drafts and tokens, from the back end and from the reference."""
    num_reqs, depth, vocab = draft.shape
    seeds = torch.arange(num_reqs) + seed
    batch = make_batch(num_reqs, method=method, seeds=seeds, positions=position, **params)
    drafts = draft.argmax(2)
    for step in range(depth if sampled else 0):
        drafts[:, step] = sample_draft(draft[:, step], batch, step, backend=backend)
    result = verify(target, drafts, batch, draft_logits=draft if sampled else None, backend=backend)
    emitted = [row[row >= 0].tolist() for row in result.token_ids]

    expected = []
    for request, seed in enumerate(seeds.tolist()):
        p = torch.stack([distribution(row, **params) for row in target[request]])
        q = p.new_zeros(depth, vocab)
        for step, row in enumerate(draft[request]):
            q[step] = distribution(row, **(params if sampled else {"temperature": 0}))
        tokens = [reference.draft(row, step, seed, position, method) for step, row in enumerate(q)]
        expected.append((tokens, reference.verify(p, q, tokens, seed, position, method)))
    return list(zip(drafts.tolist(), emitted, strict=True)), expected


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=12)
@given(
    kind=st.sampled_from(ROW_KINDS),
    vocab=st.sampled_from([2, 5, 128, 130, 1000]),
    dtype=st.sampled_from(DTYPES),
    depth=st.integers(0, 3),
    sampled=st.booleans(),
    seed=st.integers(-(2**62), 2**62),
    position=st.integers(0, 2**40),
    temperature=st.sampled_from([1.0, 0.0, 0.4, 2.5]),
    top_k=st.sampled_from([0, 0, 1, 7, 300]),
    top_p=st.sampled_from([1.0, 1.0, 0.517, 0.951]),
    min_p=st.sampled_from([0.0, 0.0, 0.021, 0.37]),
)
def test_any_rows_and_filters(backend, method, kind, vocab, dtype, depth, seed, **rest):
    target = make_rows(kind, SIZE * (depth + 1), vocab, seed % 1000).view(SIZE, -1, vocab)
    draft = target[:, :depth] + make_rows("normal", depth, vocab, seed % 999) / 4
    found, expected = both_ways(
        backend, target.to(dtype), draft.to(dtype), method, seed=seed, **rest
    )
    assert found == expected


@pytest.mark.parametrize("sampled", [True, False])
@pytest.mark.parametrize("method", METHODS)
def test_where_every_length_is_likely(backend, method, sampled):
    target, draft = (make_rows("normal", 64, 3, seed).view(16, 4, 3) / 4 for seed in (0, 1))
    found, expected = both_ways(backend, target, draft[:, :3], method, sampled, 0, 5)
    assert {len(emitted) for _, emitted in expected} >= {1, 2, 3}
    assert found == expected


@pytest.mark.parametrize("method", ["standard", "block"])
def test_the_reference_is_exact_for_the_true_q_alone(method):
    p = torch.tensor([[0.2, 0.5, 0.3]] * 3, dtype=torch.float64)
    q = torch.tensor([[0.6, 0.3, 0.1]] * 2, dtype=torch.float64)

    def first_two_tokens(seed, told_q):
        drafts = [reference.draft(row, step, seed, 0, method) for step, row in enumerate(q)]
        tokens = reference.verify(p, told_q, drafts, seed, 0, method)
        return (tokens + reference.verify(p[:1], q[:0], [], seed, 1, method))[:2]

    joint = chain(p[0], p, 2)
    assert fits([first_two_tokens(seed, q) for seed in range(1000)], joint)
    assert not fits([first_two_tokens(seed, q.flip(1)) for seed in range(200)], joint)


@pytest.mark.parametrize("method", ["standard", "block"])
def test_a_residual_that_lies_in_the_targets_lightest_tile(backend, method):
    """The tiles with the highest bounds have none of it, so a draw must read on."""
    target = make_rows("normal", 8, 1500, 0).view(4, 2, -1) / 9
    target[..., 1408:] -= 3
    target[..., 0] = -torch.inf
    draft = target[:, :1].clone()
    draft[..., 1408:], draft[..., 0] = -torch.inf, -3
    batch, drafts = make_batch(4, method=method), torch.zeros(4, 1, dtype=torch.int64)
    found = verify(target, drafts, batch, draft_logits=draft, backend=backend).token_ids[:, 0]
    for request, token in enumerate(found.tolist()):
        p, q = (torch.stack([*map(distribution, rows[request])]) for rows in (target, draft))
        assert [token] == reference.verify(p, q, [0], int(batch.seeds[request]), 7, method)
        assert token >= 1408


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("method", METHODS)
def test_a_token_past_the_tiles_that_a_kernel_orders_at_once(backend, method):
    target = make_rows("normal", 2, 270_001, 0).view(1, 2, -1) / 3
    target[..., 262_144:] += 9
    found, expected = both_ways(backend, target, target[:, 1:], method, True, 0, 5)
    assert found == expected
    assert min(found[0][1]) >= 262_144
