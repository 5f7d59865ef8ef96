"""Edits that a back end applies as it reads are those of editing the logits beforehand."""

import pytest
import torch

from ascend_spec.ops.interface import DraftDistributions, Edits, Fault, Histories
from ascend_spec.ops.torch_backend import TorchBackend
from tests.support.rows import make_rows
from tests.support.simulation import DTYPES, make_batch

VOCAB, SIZE, WIDTH = 4200, 4, 3
REPETITION, FREQUENCY, PRESENCE = 1.6, 0.7, -0.4


def packed(flags):
    """Packs [N, V] bool into [N, words] int32, lowest bit first."""
    bits = torch.nn.functional.pad(flags, (0, -flags.shape[1] % 32)).unflatten(1, (-1, 32))
    return (bits.long() << torch.arange(32)).sum(2).int()


def penalised(row, counts, in_prompt, drafts):
    counts = counts + torch.bincount(drafts, minlength=VOCAB)
    scaled = torch.where(row > 0, row / REPETITION, row * REPETITION)
    row = torch.where(in_prompt | (counts > 0), scaled, row)
    return row - FREQUENCY * counts - PRESENCE * (counts > 0)


@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("standard", {"temperature": 0.0}),
        ("block", {"top_k": 20, "top_p": 0.95}),
        ("coupled", {"temperature": 1.5, "top_p": 0.9}),
        pytest.param("standard", {"top_k": 900, "top_p": 0.99}, marks=pytest.mark.extended),
    ],
    ids=str,
)
def test_copies_and_penalties(backend, method, params):
    """The requests have no edit, a copy, penalties, and both."""
    logits = make_rows("normal", 1, VOCAB, 0).bfloat16().expand(SIZE, WIDTH, -1).contiguous()
    counts = (make_rows("normal", 2, VOCAB, 1) - 2).clamp(min=0).int()
    in_prompt, edited = make_rows("normal", 2, VOCAB, 2) > 1, logits.float()
    edited[[1, 3]] = edited[[1, 3]].flip(2)
    copies, batch = edited[[1, 3]].flatten(0, 1), make_batch(SIZE, method=method, **params)
    drafts, summaries = torch.zeros(SIZE, WIDTH, dtype=torch.int64), torch.empty(SIZE, WIDTH, 3)
    q = DraftDistributions(torch.empty_like(edited), summaries, torch.arange(SIZE))
    for step in range(WIDTH):
        for slot, request in enumerate((3, 2)):
            history = counts[slot], in_prompt[slot], drafts[request, :step]
            edited[request, step] = penalised(edited[request, step], *history)
        drafts[:, step] = TorchBackend().sample_draft(edited[:, step] * 1.5, batch, step, q)

    places = torch.tensor([[-1.0, -1], [0, -1], [-1, 1], [WIDTH, 0]])
    rows = torch.arange(SIZE * WIDTH).view(SIZE, WIDTH)
    edits = Edits(
        table=torch.cat([places, torch.tensor([[REPETITION, FREQUENCY, PRESENCE]] * SIZE)], 1),
        copied_rows=rows[[1, 3]].flatten(),
        penalised=torch.tensor([2, 3]),
        penalised_rows=rows[2:],
        copies=copies,
        histories=Histories(counts, packed(in_prompt)),
    )
    rest = None, drafts[:, :-1], batch, q
    expected = TorchBackend().verify(edited.flatten(0, 1), *rest).token_ids
    unedited = TorchBackend().verify(logits.flatten(0, 1), *rest).token_ids
    assert (expected != unedited).any(1).tolist() == [False, True, True, True]
    assert backend.verify(logits.flatten(0, 1), *rest, edits=edits).token_ids.equal(expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("bits", [VOCAB, 4096], ids=["whole", "a shorter tokenizer"])
def test_a_mask_bans_in_place_and_keeps_nan(backend, dtype, bits):
    padded = make_rows("normal", 3, VOCAB + 8, 0).to(dtype)
    logits, rows, allowed = padded[:, :VOCAB], [2, 0], make_rows("normal", 2, bits, 1) > 0
    allowed[1, 5], logits[0, 5] = False, torch.nan
    expected, banned = padded.clone(), ~torch.nn.functional.pad(allowed, (0, VOCAB - bits))
    expected[rows, :VOCAB] = logits[rows].masked_fill(banned, -torch.inf)
    expected[0, 5] = torch.nan
    backend.mask(logits, torch.tensor(rows), packed(allowed))
    torch.testing.assert_close(padded, expected, equal_nan=True, rtol=0, atol=0)
    no_drafts = torch.empty(3, 0, dtype=torch.int64)
    faults = backend.verify(logits, None, no_drafts, make_batch(3), None).fault
    assert faults.tolist() == [Fault.NAN, Fault.NONE, Fault.NONE]
