"""A request's tokens follow from its seed and position alone, in this release and the next."""

import pytest
import torch

from ascend_spec import sample_draft, verify
from ascend_spec.ops import noise
from ascend_spec.ops.interface import DraftRound, Hints
from ascend_spec.ops.torch_backend import TorchBackend, tiles
from tests.support.reference import fits
from tests.support.rows import make_rows
from tests.support.simulation import METHODS, Simulation, make_batch

WORD = 2**32


def mix(word):
    word %= WORD
    word = (word ^ word >> 16) * 0x85EBCA6B % WORD
    word = (word ^ word >> 13) * 0xC2B2AE35 % WORD
    return word ^ word >> 16


def documented_uniform(seed, position, stream, step, index):
    """Follows the recipe in docs/developer/sampling.md, in Python integers."""
    halves = (seed % WORD, seed % 2**64 // WORD, position % WORD, position // WORD)
    first = (0x243F6A88, 0x13198A2E, 0xA4093822, 0x082EFA98)
    second = (0x85A308D3, 0x03707344, 0x299F31D0, 0xEC4E6C89)
    k0, k1 = (
        sum(mix(half + salt) for half, salt in zip(halves, salts, strict=True)) % WORD
        for salts in (first, second)
    )
    return (mix(mix((stream << 28 | step << 20 | index) ^ k0) + k1) + 0.5) / WORD


@pytest.mark.parametrize(("seed", "position"), [(0, 0), (-5, 77), (2**63 - 1, 2**33 + 1)])
def test_noise_follows_the_documented_recipe(seed, position):
    key = noise.keys(torch.tensor([seed]), torch.tensor([position]))
    for stream, name in enumerate(["DRAFT", "ACCEPT", "RECOVER", "COUPLED"]):
        expected = [documented_uniform(seed, position, stream, 2, index) for index in range(200)]
        actual = noise.uniforms(key, noise.Stream[name], 200, step=2)[0]
        assert actual.tolist() == pytest.approx(expected, rel=2e-7)


@pytest.mark.parametrize("bits", [0, -1])
def test_exp_noise_stays_positive_and_finite_at_the_extreme_hashes(monkeypatch, bits):
    monkeypatch.setattr(noise, "_mix", lambda _, left, right: torch.full_like(left ^ right, bits))
    exp_noise = noise.make_exp_noise(torch.zeros(1, 2, dtype=torch.int32), noise.Stream.DRAFT, 10)
    assert (exp_noise > 0).all()
    assert exp_noise.isfinite().all()


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("standard", [[423, -1, -1, -1], [906, -1, -1, -1], [725, 887, 333, -1]]),
        ("block", [[423, -1, -1, -1], [38, 68, 267, 906], [333, -1, -1, -1]]),
        ("coupled", [[398, 625, -1, -1], [278, 532, 995, -1], [917, 464, 887, 532]]),
    ],
)
def test_known_answers(backend, method, expected):
    ids = torch.arange(1000)
    target = (ids * 37 % 101 / 16).expand(3, 4, -1)
    draft = (ids * 37 % 101 / 16 + ids % 3).expand(3, 3, -1)
    batch = make_batch(3, method=method, seeds=[1, 2**40, -7], positions=[0, 5, 70_000])
    drafts = [sample_draft(draft[:, step], batch, step, backend=backend) for step in range(3)]
    result = verify(target, torch.stack(drafts, 1), batch, draft_logits=draft, backend=backend)
    assert result.token_ids.tolist() == expected


@pytest.mark.parametrize(
    ("seed_step", "position_step"), [(1, 0), (0, 1), (1, -1), (2**32, 0), (0, 2**32)]
)
def test_nearby_keys_draw_independently(seed_step, position_step):
    seeds, logits = torch.arange(20_000) * 2, torch.zeros(20_000, 4)
    first = sample_draft(logits, make_batch(20_000, seeds=seeds), 0)
    shifted = make_batch(20_000, seeds=seeds + seed_step, positions=7 + position_step)
    assert fits(torch.stack([first, sample_draft(logits, shifted, 0)], 1), torch.ones(4, 4))
    assert not fits(torch.stack([first, first], 1), torch.ones(4, 4))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("num_drafts", [0, 2])
def test_neighbours_do_not_move_a_seed(backend, method, num_drafts):
    logits = make_rows("normal", 8, 1500, seed=1).view(2, 4, -1)
    drafts = logits[:, :3].argmax(2)
    drafts[1, num_drafts:] = -1
    for seed in range(4):
        alone = make_batch(1, method=method, seeds=seed, top_k=3)
        by_itself = verify(
            logits[1:, : num_drafts + 1], drafts[1:, :num_drafts], alone, backend=backend
        )
        beside = make_batch(2, method=method, seeds=[9, seed], top_k=[0, 3], top_p=[0.8, 1])
        both = verify(logits, drafts, beside, backend=backend)
        assert both.token_ids[1, : num_drafts + 1].equal(by_itself.token_ids[0])


def test_coupled_tokens_ignore_speculation():
    target, draft = make_rows("normal", 8, 4, seed=3).view(2, 4, 4) / 3
    common = {"method": "coupled", "length": 8, "trials": 256, "token_ids": (0, 1, 129, 256)}
    plain = Simulation(target, draft, depth=0, sampled_drafts=False, **common).run()
    assert len(plain.unique(dim=0)) > 50
    for variant in ({"depth": 1}, {"depth": 5}, {"sampled_drafts": False}, {"ragged": True}):
        assert Simulation(target, draft, **variant, **common).run().equal(plain)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("params", [{}, {"top_p": 0.9}, {"top_k": 2}], ids=str)
def test_the_size_of_chunks_changes_nothing(monkeypatch, method, params):
    logits = make_rows("normal", 28, 1100, seed=2).view(7, 4, -1).bfloat16()
    batch = make_batch(7, method=method, temperature=torch.linspace(0, 2, 7), **params)
    draft_logits = logits[:, :3] * 0.8

    def run():
        drafts = torch.stack([sample_draft(draft_logits[:, i], batch, i) for i in range(3)], 1)
        return verify(logits, drafts, batch, draft_logits=draft_logits).token_ids

    in_one_chunk = run()
    monkeypatch.setattr(tiles, "CHUNK_ELEMENTS", 2500)
    assert run().equal(in_one_chunk)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("as_step", [int, torch.tensor])
def test_what_a_server_keeps_between_steps_changes_no_token(method, as_step):
    """The last request stands at the end of the table of positions."""
    logits, backend = make_rows("normal", 16, 300, seed=4).view(4, 4, -1) / 3, TorchBackend()
    plain = make_batch(4, method=method, seeds=[1, -2, 2**50, 4], positions=[0, 9, 300, 5000])
    hints, coupled = Hints(max_position=5000, unit_temperature=True), torch.tensor([0, 1, 0, 1])

    def run(batch, coupled):
        steps = [as_step(step) for step in range(3)]
        drafts = [backend.sample_draft(logits[:, i], batch, i, coupled=coupled) for i in steps]
        drafts = torch.stack(drafts, 1)
        result = backend.verify(logits.flatten(0, 1), None, drafts, batch, None, coupled=coupled)
        return drafts.tolist(), result.token_ids.tolist()

    for flags in (None, coupled):
        lasting = plain.changed(hints=hints, memo={}, draft_round=DraftRound(3))
        assert run(lasting, flags) == run(plain, flags)
        assert lasting.memo
        assert lasting.draft_round.noise is not None
