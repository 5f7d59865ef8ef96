"""The joint distribution of the output is the target's, whatever is drafted."""

from dataclasses import replace

import pytest
import torch

from ascend_spec import sample_draft, verify
from ascend_spec.ops import noise
from ascend_spec.ops.torch_backend import backend as torch_backend
from ascend_spec.ops.torch_backend import rejection
from tests.support.reference import distribution, fits
from tests.support.simulation import DTYPES, METHODS, Simulation, logs, make_batch, over_accepting

P, Q = logs(0.1, 0.6, 0.3), logs(0.5, 0.4, 0.1)
TRIALS = 131_072
CHAIN = logs(
    [0.1, 0.5, 0.25, 0.15], [0.4, 0.1, 0.3, 0.2], [0.2, 0.2, 0.1, 0.5], [0.3, 0.3, 0.3, 0.1]
)
OTHER = logs([0.3, 0.4, 0.1, 0.2], [0.5, 0.2, 0.2, 0.1], [0.1, 0.3, 0.2, 0.4], [0.2, 0.1, 0.6, 0.1])

each_method = pytest.mark.parametrize("method", METHODS)
each_drafting = pytest.mark.parametrize("sampled", [False, True], ids=["argmax", "sampled"])


@each_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_four_tokens_over_several_steps(method, dtype):
    Simulation(P.to(dtype), Q.to(dtype), method, trials=TRIALS).assert_exact()


@each_method
@each_drafting
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ragged_drafts_in_a_chain(method, sampled, dtype):
    Simulation(CHAIN.to(dtype), OTHER.to(dtype), method, sampled, ragged=True).assert_exact()


@each_method
@each_drafting
@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0.6},
        {"top_k": 2},
        {"top_p": 0.72},
        {"min_p": 0.45},
        {"temperature": 1.5, "min_p": 0.3, "top_k": 3, "top_p": 0.75},
    ],
    ids=str,
)
def test_sampling_parameters(method, sampled, params):
    Simulation(CHAIN, OTHER, method, sampled, params=params).assert_exact()


@each_method
@each_drafting
def test_tokens_in_several_tiles(method, sampled):
    spread = (0, 1, 129, 256)  # Shared tiles, shared lanes and a short last tile.
    Simulation(CHAIN, OTHER, method, sampled, 2, 2, 8192, token_ids=spread).assert_exact()


@each_method
def test_q_is_the_filtered_distribution_that_was_sampled_from(method):
    simulation = Simulation(P, Q, method, params={"top_k": 2})
    assert simulation.joint().sum((1, 2, 3)).tolist() == pytest.approx([0, 2 / 3, 1 / 3])
    assert fits(simulation.run(), simulation.joint())

    def from_unfiltered_q(logits, batch, step):
        return sample_draft(logits, replace(batch, top_k=None), step)

    # Coupled verification never looks at q, so no draft can bias it.
    mismatched = simulation.run(sample_draft=from_unfiltered_q)
    assert fits(mismatched, simulation.joint()) == (method == "coupled")


@each_method
def test_reduced_draft_vocabulary(method):
    draft = torch.full((8,), -torch.inf)
    draft[[1, 4, 7]] = torch.tensor([0.0, 1.0, 0.5])
    Simulation(torch.zeros(8), draft, method, length=2).assert_exact()


def one_step(p, drafts, sampler=verify, trials=32_768, **params):
    drafts = torch.tensor(drafts).expand(trials, -1)
    logits = p.expand(trials, drafts.shape[1] + 1, -1)
    return sampler(logits, drafts, make_batch(trials, **params))


@each_method
def test_no_over_acceptance(method):
    lengths = torch.tensor([0.5, 0.25, 0.125, 0.125])
    for sampler, exact in ((verify, True), (over_accepting, False)):
        result = one_step(logs(0.5, 0.5), [0, 0, 0], sampler, method=method)
        assert fits(result.num_accepted, lengths) == exact


@each_method
@pytest.mark.parametrize(
    ("p", "drafts", "params", "expected"),
    [
        ((0.1, 0.9), [0], {}, (0.1, 0.9)),
        ((0.05, 0.05, 0.05, 0.85), [3, -1], {}, (0.05, 0.05, 0.05, 0.85)),
        ((0.6, 0.3, 0.1), [1], {"min_p": 0.25}, (2 / 3, 1 / 3, 0)),
    ],
)
def test_first_token(method, p, drafts, params, expected):
    for sampler, exact in ((verify, True), (over_accepting, False)):
        result = one_step(logs(*p), drafts, sampler, method=method, **params)
        assert fits(result.token_ids[:, 0], expected) == exact


@each_method
@pytest.mark.parametrize("drafts", [[-1, -1], [-1, 3], [4, 3], [2**31 - 1, 0], [2]], ids=str)
def test_drafts_that_cannot_be_accepted(method, drafts):
    p = logs(0.15, 0.25, 0.01, 0.59)
    result = one_step(p, drafts, method=method, min_p=0.1)
    assert not result.num_accepted.any()
    assert fits(result.token_ids[:, 0], distribution(p, min_p=0.1))
    too_hot = one_step(p, drafts, method=method, min_p=0.1, temperature=1.1)
    assert not fits(too_hot.token_ids[:, 0], distribution(p, min_p=0.1))


@each_method
def test_greedy_and_sampled_requests_mix(method):
    temperature = torch.tensor([0.0, 1.0]).repeat(16_384)
    for sampler, exact in ((verify, True), (over_accepting, False)):
        result = one_step(logs(0.6, 0.4), [0], sampler, method=method, temperature=temperature)
        assert (result.token_ids[::2] == 0).all()
        assert fits(result.token_ids[1::2, 0], [0.6, 0.4]) == exact


@each_method
def test_infinite_logits_share_the_mass(method):
    logits = torch.tensor([torch.inf, 3e38 / 2, torch.inf, -torch.inf, torch.inf])
    result = one_step(logits, [0], method=method, top_k=2, top_p=0.5, min_p=0.1)
    assert fits(result.token_ids[:, 0], [1, 0, 1, 0, 1])
    assert not fits(result.token_ids[:, 0], [1.1, 0, 1, 0, 1])


@pytest.mark.parametrize(("method", "accepted"), [("standard", 10 / 9), ("block", 11 / 9)])
def test_expected_accepted_drafts(method, accepted):
    batch = make_batch(TRIALS, method=method)
    q = logs(2 / 3, 1 / 3).expand(TRIALS, 2, 2)
    drafts = torch.stack([sample_draft(q[:, step], batch, step) for step in range(2)], dim=1)
    result = verify(logs(1 / 3, 2 / 3).expand(TRIALS, 3, 2), drafts, batch, draft_logits=q)
    assert result.num_accepted.double().mean() == pytest.approx(accepted, abs=0.01)


@each_method
def test_a_drafter_that_breaks_down_leaves_the_output_exact(method):
    draft = OTHER.clone()
    draft[1, 2], draft[3] = torch.nan, -torch.inf

    def stop_at_placeholders(logits, drafts, batch, **kwargs):
        assert (drafts == -1).any()
        return verify(logits, drafts, batch, **kwargs)

    simulation = Simulation(CHAIN, draft, method)
    assert fits(simulation.run(stop_at_placeholders), simulation.joint())
    assert not fits(simulation.run(over_accepting), simulation.joint())


def test_a_flat_tail_keeps_its_mass():
    """Tokens of probability 1e-5 win only on noise near 0, where coarse uniforms fail."""
    logits = torch.full((4096,), -11.5)
    logits[0] = 0
    p = distribution(logits)
    in_tail = sample_draft(logits.expand(8192, -1), make_batch(8192), 0) > 0
    assert fits(in_tail.long(), [p[0], 1 - p[0]])
    assert not fits(in_tail.long(), [p[0], 0.6 * (1 - p[0])])


class TestKnownMistakesAreCaught:
    def test_recovery_that_reuses_the_drafts_noise(self, monkeypatch):
        def reusing(key, count, vocab, coupled):
            uniforms = noise.uniforms(key, noise.Stream.ACCEPT, count)
            return uniforms, noise.make_exp_noise(key, noise.Stream.DRAFT, vocab)

        monkeypatch.setattr(noise, "for_rejection", reusing)
        simulation = Simulation(P, Q, trials=TRIALS)
        assert not fits(simulation.run(), simulation.joint())

    def test_block_noise_keyed_by_position_alone(self, monkeypatch):
        def key_at(batch, offset):
            return noise.keys(batch.seeds, batch.positions + offset)

        def for_drafts(batch, step, vocab, coupled):
            return noise.make_exp_noise(key_at(batch, step), noise.Stream.DRAFT, vocab)

        def for_rejection(key, count, vocab, coupled):
            batch = batches[-1]
            tests = [noise.uniforms(key_at(batch, i), noise.Stream.ACCEPT, 1) for i in range(count)]
            return torch.cat(tests, dim=1), noise.make_exp_noise(key, noise.Stream.RECOVER, vocab)

        def noting(batch, positions, keys_at=rejection.keys_at):
            batches.append(batch)
            return keys_at(batch, positions)

        batches = []
        monkeypatch.setattr(torch_backend, "draft_noise", for_drafts)
        monkeypatch.setattr(rejection, "keys_at", noting)
        monkeypatch.setattr(noise, "for_rejection", for_rejection)
        simulation = Simulation(P, Q, "block", trials=TRIALS)
        assert not fits(simulation.run(), simulation.joint())
        # The same keys do no harm where no later test decides an earlier token.
        assert fits(replace(simulation, method="standard").run(), simulation.joint())

    @pytest.mark.parametrize(
        ("method", "sampled", "exact"),
        [("standard", True, False), ("standard", False, True), ("coupled", True, True)],
    )
    def test_drafts_dropped_by_a_grammar(self, method, sampled, exact):
        def trimming(logits, drafts, batch, **kwargs):
            return verify(logits, drafts.masked_fill(drafts == 2, -1), batch, **kwargs)

        simulation = Simulation(logs(0.5, 0.5, 0), logs(0.5, 0.1, 0.4), method, sampled)
        assert fits(simulation.run(trimming), simulation.joint()) == exact

    def test_noise_keyed_by_a_clamped_position(self):
        def clamped(logits, batch, step):
            return sample_draft(logits, replace(batch, positions=batch.positions * 0), step)

        simulation = Simulation(P, Q)
        assert not fits(simulation.run(sample_draft=clamped), simulation.joint())
