import pytest
import torch

from ascend_spec.ops.torch_backend import TorchBackend
from ascend_spec.sampling.drafting import DraftCache
from tests.support.reference import distribution, fits
from tests.support.simulation import logs, make_batch


def make_cache(capacity):
    return DraftCache(capacity, 1, 3, torch.bfloat16, torch.device("cpu"))


def test_slots_follow_requests_and_are_reused():
    cache = make_cache(3)
    a, b, c = cache.assign(["a", "b", "c"])
    assert cache.assign(["c", "a"]) == [c, a]
    assert cache.find(["b", "new"]) == [b, cache.spare_slot]
    cache.release(["a", "unknown"])
    assert cache.assign(["d"]) == [a]
    assert cache.find(["a"]) == [cache.spare_slot]


def test_a_full_cache_takes_from_an_idle_request():
    cache = make_cache(2)
    a, b = cache.assign(["a", "b"])
    assert cache.assign(["new", "a"]) == [b, a]
    assert cache.find(["b"]) == [cache.spare_slot]


@pytest.mark.parametrize("as_step", [int, torch.tensor])
def test_each_slot_and_step_keeps_its_own_row_until_it_is_forgotten(backend, as_step):
    cache, slots = DraftCache(4, 2, 3, torch.float32, torch.device("cpu")), torch.tensor([3, 0, 1])
    logits, batch = torch.arange(1.0, 19.0).view(3, 2, 3), make_batch(3)
    q = cache.distributions(slots)
    for step in range(2):
        backend.sample_draft(logits[:, step], batch, as_step(step), q)
    cache.forget(slots[:1])
    assert q.logits[slots].equal(logits)
    torch.testing.assert_close(q.summaries[slots[1:]], backend.summarise(logits, batch)[1:])
    assert not q.summaries[slots[0]].any()


def test_greedy_coupled_and_failed_draws_leave_no_q_in_the_slot_that_they_share(backend):
    cache, logits = make_cache(1), torch.zeros(5, 3, dtype=torch.bfloat16)
    logits[2, 1], logits[3] = torch.nan, -torch.inf
    batch, coupled = make_batch(5, temperature=[0, 1, 1, 1, 1]), torch.tensor([0, 1, 0, 0, 0])
    for row in range(5):
        q = cache.distributions((torch.arange(5) != row).long())
        q.summaries.fill_(1)
        tokens = backend.sample_draft(logits, batch, 0, q, coupled=coupled, filler=7)
        assert q.summaries[0, 0, 2] == (3 if row == 4 else 0)
        assert tokens[2:4].tolist() == [7, 7]


@pytest.mark.parametrize("method", ["standard", "block"])
def test_the_output_is_exact_with_a_slot_and_without_but_not_with_anothers(method):
    trials, backend, p = 20_000, TorchBackend(), logs(0.1, 0.6, 0.3)
    cache, batch = make_cache(trials), make_batch(trials, method=method)
    q = logs([0.5, 0.4, 0.1], [0.1, 0.2, 0.7]).bfloat16().repeat(trials // 2, 1)
    slots = torch.tensor(cache.assign([str(request) for request in range(trials)]))
    drafts = backend.sample_draft(q, batch, 0, cache.distributions(slots))
    spare = torch.full_like(slots, cache.spare_slot)

    def is_exact(slots):
        result = backend.verify(
            p.expand(2 * trials, 3), None, drafts[:, None], batch, cache.distributions(slots)
        )
        return fits(result.token_ids[:, 0], distribution(p))

    assert is_exact(slots)
    assert is_exact(spare)
    assert not is_exact(slots.roll(1))
