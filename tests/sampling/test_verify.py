"""Tests what `verify` and `sample_draft` return for given inputs, on every back end."""

import pytest
import torch

from ascend_spec import sample_draft, verify
from ascend_spec.ops.interface import Fault, Hints
from tests.support.simulation import DTYPES, METHODS, logs, make_batch

each_method = pytest.mark.parametrize("method", METHODS)
each_temperature = pytest.mark.parametrize("temperature", [0.0, 1.0])


def certain(token_ids, vocab=300):
    """Returns logits that leave one choice in each row."""
    return torch.nn.functional.one_hot(torch.tensor(token_ids), vocab).float().log()


def random_logits(*shape, seed=0):
    return 2 * torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@each_method
@each_temperature
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_accepts_the_matching_prefix_then_recovers_or_adds_a_bonus(
    backend, method, temperature, dtype
):
    logits = certain([[5, 200, 299, 0]] * 5).to(dtype)
    drafts = torch.tensor([[5, 200, 299], [5, 7, 299], [6, 200, 299], [5, -1, 299], [300, 1, 1]])
    batch = make_batch(5, method=method, temperature=temperature)
    result = verify(logits, drafts, batch, backend=backend)
    assert result.token_ids.tolist() == [
        [5, 200, 299, 0],
        [5, 200, -1, -1],
        [5, -1, -1, -1],
        [5, 200, -1, -1],
        [5, -1, -1, -1],
    ]
    assert result.num_accepted.tolist() == [3, 1, 0, 1, 0]
    assert not result.failed.any()


@each_method
@each_temperature
def test_flat_rows_with_ragged_and_zero_drafts(backend, method, temperature):
    logits = torch.cat([certain([1, 2, 3, 4, 5, 6]), torch.full((2, 300), torch.nan)])
    drafts = torch.tensor([[1, 2], [4, 5], [5, 6]], dtype=torch.int32)
    bounds = torch.tensor([0, 3, 4, 6], dtype=torch.int32)
    batch = make_batch(3, method=method, temperature=temperature)
    result = verify(logits, drafts, batch, cu_num_logits=bounds, backend=backend)
    assert result.token_ids.tolist() == [[1, 2, 3], [4, -1, -1], [5, 6, -1]]


@each_method
def test_no_drafts_and_no_requests(backend, method):
    none = torch.empty(2, 0, dtype=torch.int64)
    result = verify(certain([[3], [130]]), none, make_batch(2, method=method), backend=backend)
    assert result.token_ids.tolist() == [[3], [130]]
    empty = make_batch(0, method=method)
    assert verify(torch.empty(0, 3, 5), none.T, empty, backend=backend).token_ids.shape == (0, 3)
    assert sample_draft(torch.empty(0, 5), empty, 0, backend=backend).shape == (0,)


def test_greedy_ties_go_to_the_lowest_id(backend):
    logits = torch.zeros(2, 2, 400)
    logits[..., [390, 135, 131]] = 1
    drafts = torch.tensor([[131], [135]])
    for temperature in ([0.0, 0.0], [9e-6, 0.0]):
        result = verify(logits, drafts, make_batch(2, temperature=temperature), backend=backend)
        assert result.token_ids.tolist() == [[131, 131], [131, -1]]


def test_each_request_recovers_from_its_own_residual(backend):
    picks = torch.arange(64) % 4
    logits = certain(picks[:, None].expand(-1, 4).tolist(), vocab=4)
    drafts = ((picks + 1) % 4)[:, None].expand(-1, 3)
    assert verify(logits, drafts, make_batch(64), backend=backend).token_ids[:, 0].equal(picks)


@each_method
@each_temperature
@pytest.mark.parametrize("row", [0, 1, 2])
@pytest.mark.parametrize("params", [{}, {"top_k": 1}, {"top_p": 0.5, "min_p": 0.1}], ids=str)
def test_nan_fails_its_own_request_only(backend, method, temperature, row, params):
    logits, drafts = random_logits(3, 3, 700), torch.tensor([[1, 2]] * 3)
    batch = make_batch(3, method=method, temperature=temperature, **params)
    clean = verify(logits, drafts, batch, backend=backend)
    logits[1, row, 699] = torch.nan
    result = verify(logits, drafts, batch, backend=backend)
    assert result.failed.tolist() == [False, True, False]
    assert result.fault[1] == Fault.NAN
    assert result.token_ids[1].tolist() == [-1, -1, -1]
    assert result.num_accepted[1] == 0
    assert result.token_ids[::2].equal(clean.token_ids[::2])


@each_method
@each_temperature
def test_nan_in_padding_is_ignored(backend, method, temperature):
    logits = certain([[1, 2, 3, 4]])
    draft_logits = logits[:, :3].clone()
    logits[0, 2:], draft_logits[0, 1:] = torch.nan, torch.nan
    batch = make_batch(1, method=method, temperature=temperature)
    drafts = torch.tensor([[1, -1, 3]])
    result = verify(logits, drafts, batch, draft_logits=draft_logits, backend=backend)
    assert result.token_ids.tolist() == [[1, 2, -1, -1]]


@each_method
@each_temperature
@pytest.mark.parametrize("sampled", [False, True])
def test_an_all_masked_row_fails_only_if_it_is_reached(backend, method, temperature, sampled):
    logits = certain([[1, 0, 3]] * 2)
    logits[:, 1] = -torch.inf
    drafts = [[1, 0], [2, 0]]
    result = verify(
        logits,
        torch.tensor(drafts),
        make_batch(2, method=method, temperature=temperature),
        draft_logits=certain(drafts) if sampled else None,
        backend=backend,
    )
    assert result.fault.tolist() == [Fault.ALL_MASKED, Fault.NONE]
    assert result.token_ids.tolist() == [[-1, -1, -1], [1, -1, -1]]


@each_method
def test_a_mask_that_starts_inside_the_draft(backend, method):
    logits = logs(1, 0, 0)[None, None].repeat(1, 4, 1)
    logits[0, 1:] = torch.tensor([-torch.inf, -30, -torch.inf])
    batch = make_batch(1, method=method)
    inside = verify(logits, torch.tensor([[0, 2, 2]]), batch, backend=backend)
    on_bonus = verify(logits[:, :2], torch.tensor([[0]]), batch, backend=backend)
    assert inside.token_ids.tolist() == [[0, 1, -1, -1]]
    assert on_bonus.token_ids.tolist() == [[0, 1]]


@pytest.mark.parametrize("method", ["standard", "block"])
def test_an_empty_residual_falls_back_on_p(backend, method):
    logits = logs(0, 0.5, 0.5).expand(16, 2, 3)
    impossible = torch.zeros(16, 1, dtype=torch.int64)
    batch = make_batch(16, method=method)
    result = verify(logits, impossible, batch, draft_logits=logits[:, :1], backend=backend)
    assert set(result.token_ids[:, 0].tolist()) == {1, 2}


@each_method
def test_large_logits_at_a_low_temperature(backend, method):
    logits = torch.tensor([[[59_968.0, 60_000.0, -60_000.0]] * 2], dtype=torch.float16)
    batch = make_batch(1, method=method, temperature=2e-5, top_p=0.9)
    assert verify(logits, torch.tensor([[0]]), batch, backend=backend).token_ids[0, 0] == 1


@each_method
@each_temperature
def test_a_draft_row_without_a_distribution_gives_a_placeholder(backend, method, temperature):
    logits = certain([200] * 3)
    logits[0, 5], logits[1] = torch.nan, -torch.inf
    batch = make_batch(3, method=method, temperature=temperature)
    assert sample_draft(logits, batch, 0, backend=backend).tolist() == [-1, -1, 200]


@each_method
def test_the_step_may_be_a_tensor(backend, method):
    logits, batch = random_logits(6, 300), make_batch(6, method=method)
    by_int = torch.stack([sample_draft(logits, batch, step, backend=backend) for step in (0, 1)])
    assert not by_int[0].equal(by_int[1])
    assert sample_draft(logits, batch, torch.tensor(1), backend=backend).equal(by_int[1])
    steps = torch.arange(6) % 2
    assert sample_draft(logits, batch, steps, backend=backend).equal(by_int[steps, range(6)])


@each_method
def test_inputs_are_untouched_and_may_be_strided(backend, method):
    logits = random_logits(4, 3, 600)[..., ::2]
    draft_logits = random_logits(2, 4, 310, seed=1).transpose(0, 1)[..., :300]
    drafts = logits[:, :2].argmax(2).T.contiguous().T
    inputs = (logits, draft_logits, drafts)
    copies = [tensor.contiguous() for tensor in inputs]
    batch = make_batch(4, method=method, top_k=20, top_p=0.9, temperature=0.7)
    result = verify(logits, drafts, batch, draft_logits=draft_logits, backend=backend)
    assert all(map(torch.equal, inputs, copies))
    expected = verify(copies[0], copies[2], batch, draft_logits=copies[1], backend=backend)
    assert result.token_ids.equal(expected.token_ids)


@pytest.mark.parametrize(
    ("params", "hints"),
    [
        ({"temperature": [1, -1]}, Hints()),
        ({"temperature": [1, torch.nan]}, Hints()),
        ({"temperature": [1, torch.inf]}, Hints()),
        ({"top_p": [0.5, 0]}, Hints()),
        ({"top_p": [0.5, 1.5]}, Hints()),
        ({"min_p": [0.5, -0.1]}, Hints()),
        ({"top_k": [2, -3]}, Hints()),
        ({"positions": [0, -1]}, Hints()),
        ({"temperature": [0, 1]}, Hints(all_greedy=True)),
        ({"top_k": [2, 3]}, Hints(max_top_k=2)),
        ({"top_k": [2, 0]}, Hints(max_top_k=2)),
    ],
    ids=str,
)
def test_a_bad_value_or_hint_on_the_device_fails_its_request(backend, params, hints):
    batch = make_batch(2, hints=hints, **params)
    logits = random_logits(2, 2, 1100)
    result = verify(logits, torch.tensor([[1], [1]]), batch, backend=backend)
    assert result.fault.tolist() == [Fault.NONE, Fault.BAD_PARAMETER]
    assert result.token_ids[1].tolist() == [-1, -1]
    assert (sample_draft(logits[:, 0], batch, 0, backend=backend) >= 0).tolist() == [True, False]


@pytest.mark.parametrize("bounds", [[0, 2, 2], [0, 2, 5], [0, 2, 9], [0, 2, -1]], ids=str)
def test_bad_row_bounds_on_the_device_fail_their_request(backend, bounds):
    drafts = torch.tensor([[1], [1]])
    result = backend.verify(certain([1] * 5), torch.tensor(bounds), drafts, make_batch(2), None)
    assert result.token_ids.tolist() == [[1, 1], [-1, -1]]
