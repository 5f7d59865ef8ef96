"""Bad arguments raise an error that starts with the argument's name."""

import subprocess
import sys

import pytest
import torch

from ascend_spec import SamplingBatch, sample_draft, split_inputs_tp_to_sp, verify
from ascend_spec.ops.interface import Hints
from ascend_spec.options import ConfigError, Options, switched_off
from tests.support.simulation import make_batch

LONGS = torch.zeros(2, dtype=torch.int64)


def raises_naming(name):
    return pytest.raises((TypeError, ValueError), match=f"^{name} ")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", [1.0, 1.0]),
        ("temperature", torch.ones(2, 1)),
        ("temperature", LONGS),
        ("temperature", torch.tensor([1.0, -0.5])),
        ("temperature", torch.tensor([1.0, torch.nan])),
        ("temperature", torch.tensor([1.0, torch.inf])),
        ("seeds", LONGS.int()),
        ("seeds", LONGS[:1]),
        ("seeds", LONGS.to("meta")),
        ("positions", LONGS - 1),
        ("top_k", LONGS - 1),
        ("top_k", torch.ones(2)),
        ("top_p", torch.zeros(2)),
        ("top_p", torch.tensor([1.0, 1.1])),
        ("min_p", torch.tensor([0.0, 1.1])),
        ("method", "typical"),
    ],
)
def test_sampling_batch(name, value):
    good = {"temperature": torch.ones(2), "seeds": LONGS, "positions": LONGS}
    with raises_naming(name):
        SamplingBatch(**{**good, name: value})


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("target_logits", {"target_logits": torch.zeros(2, 2, 5)}),
        ("target_logits", {"target_logits": torch.zeros(6, 5)}),
        ("target_logits", {"target_logits": torch.zeros(2, 3, 0)}),
        ("target_logits", {"target_logits": torch.zeros(1).expand(2, 3, 2**20 + 1)}),
        ("target_logits", {"target_logits": torch.zeros(2, 3, 5, dtype=torch.int32)}),
        ("target_logits", {"cu_num_logits": torch.tensor([0, 3, 6])}),
        ("draft_token_ids", {"draft_token_ids": torch.zeros(2, 2)}),
        ("draft_token_ids", {"draft_token_ids": LONGS}),
        ("draft_token_ids", {"draft_token_ids": LONGS.expand(2, 2) - 2}),
        ("draft_token_ids", {"draft_token_ids": LONGS[:, None].expand(2, 256)}),
        ("draft_logits", {"draft_logits": torch.zeros(2, 2, 4)}),
        ("batch", {"batch": None}),
        *[
            ("cu_num_logits", {"target_logits": torch.zeros(6, 5), "cu_num_logits": bounds})
            for bounds in map(torch.tensor, ([0, 3], [0, 0, 3], [0, 4, 6], [1, 4, 7], [0.0, 3, 6]))
        ],
    ],
)
def test_verify(name, changes):
    good = {
        "target_logits": torch.zeros(2, 3, 5),
        "draft_token_ids": LONGS.expand(2, 2),
        "batch": make_batch(2),
    }
    with raises_naming(name):
        verify(**{**good, **changes})


@pytest.mark.parametrize("step", [-1, 255, 0.0, torch.tensor(-1), torch.tensor([0, 0, 0])])
def test_sample_draft(step):
    with raises_naming("step"):
        sample_draft(torch.zeros(2, 5), make_batch(2), step)
    with raises_naming("draft_logits"):
        sample_draft(torch.zeros(3, 5), make_batch(2), 0)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("x", ([1], 0, 1)),
        ("x", (torch.tensor(1), 0, 1)),
        ("rank", (LONGS, 2, 2)),
        ("rank", (LONGS, -1, 2)),
        ("world_size", (LONGS, 0, 0)),
    ],
)
def test_split(name, arguments):
    with raises_naming(name):
        split_inputs_tp_to_sp(*arguments)


def test_a_cpu_batch_finds_its_fast_paths_and_keeps_them_on_a_device():
    batch = make_batch(3, temperature=[0, 1, 1], top_k=[0, 5, 40], top_p=[0.5, 1, 1]).to("meta")
    assert batch.hints == Hints(max_top_k=40)
    assert batch.top_p is None
    assert batch.top_k.is_meta
    assert make_batch(2, top_k=[0, 5]).hints == Hints()
    assert make_batch(2, temperature=0).hints == Hints(all_greedy=True)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"on_nans": "raise"}, "unknown option 'on_nans'. Did you mean 'on_nan'"),
        ({"drafter_sp": True}, 'drafter_sp must be one of "auto", "on", "off", got True'),
        ({"verification": ["block"]}, "verification must be one of"),
        ("block", "must be a JSON object"),
        (None, "must be a JSON object"),
    ],
)
def test_options(given, message):
    with pytest.raises(ConfigError, match=message):
        Options.parse(given)


def test_the_off_switch_refuses_what_it_cannot_read(monkeypatch):
    monkeypatch.setenv("ASCEND_SPEC", "nope")
    with pytest.raises(ConfigError, match="ASCEND_SPEC must be 0"):
        switched_off()


def test_the_public_functions_need_no_host():
    code = "import sys; from ascend_spec import *; print({'vllm', 'triton'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
