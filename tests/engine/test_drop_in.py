"""`SpecRejectionSampler` in a script that was written for the host's class."""

from dataclasses import replace

import pytest
import torch

from tests.support.host import on_v1
from tests.support.reference import distribution, fits

pytestmark = on_v1

P = torch.tensor([[0.1, 0.5, 0.3, 0.1], [0.4, 0.1, 0.2, 0.3]])
Q = torch.tensor([0.5, 0.2, 0.1, 0.2])


def call(drafts, logits, draft_probs=None, plain=None, params=None, **changes):
    from vllm.v1.sample.sampler import Sampler
    from vllm.v1.spec_decode.metadata import SpecDecodeMetadata

    from ascend_spec.hosts.v1.sampler import SpecRejectionSampler
    from ascend_spec.hosts.v1.standalone import sampling_metadata

    metadata = SpecDecodeMetadata.make_dummy(drafts, logits.device)
    # The bonus rows come last, which the indices allow and an engine never does.
    rows = torch.arange(len(logits)).tensor_split([len(metadata.draft_token_ids)])
    metadata.target_logits_indices, metadata.bonus_logits_indices = rows
    sampling = sampling_metadata([params or {"temperature": 0}] * len(drafts), logits)
    return SpecRejectionSampler(plain or Sampler())(
        metadata,
        draft_probs=draft_probs,
        logits=logits,
        sampling_metadata=replace(sampling, **changes),
    )


def one_hot(*tokens):
    return 3 * torch.eye(4)[list(tokens)] + torch.tensor([0.0, 0.1, 0.2, 0.3])


@pytest.mark.parametrize("params", [{"temperature": 1.0}, {"temperature": 0.6, "top_k": 2}])
def test_it_is_exact_and_reads_draft_probs_as_they_are(params):
    torch.manual_seed(0)
    trials, p = 6000, torch.stack([distribution(row.log(), **params) for row in P])
    drafts, logits = (
        Q.multinomial(trials, True)[:, None].tolist(),
        P.log().repeat_interleave(trials, 0),
    )

    def tokens(q):
        return call(drafts, logits, q, params=params).sampled_token_ids

    found = tokens(Q.expand(trials, -1))
    accepted = found[:, 1] >= 0
    assert fits(found[:, 0], p[0])
    assert fits(found[accepted, 1], p[1])
    assert accepted.float().mean() == pytest.approx(float(torch.minimum(p[0], Q).sum()), abs=0.02)
    assert fits(tokens(None)[:, 0], p[0])
    assert not fits(tokens(Q.flip(0).expand(trials, -1))[:, 0], p[0])


def test_a_generator_decides_its_request_alone_and_moves_on():
    def tokens(generators):
        flat = torch.zeros(8 * 3, 500)
        output = call([[1, 2]] * 8, flat, params={"temperature": 1.0}, generators=generators)
        return output.sampled_token_ids[:, 0].tolist()

    torch.manual_seed(0)
    first, again = (torch.Generator().manual_seed(7) for _ in range(2))
    one, other = tokens({2: first}), tokens({5: again})
    assert one[2] == other[5]
    assert one[0] != other[0]
    assert tokens({2: first})[2] != one[2]


def test_ragged_drafts_edits_and_logprobs():
    logits = one_hot(1, 1, 2, 0, 1, 2, 3)
    output = call([[1, 1], [], [2, 3]], logits, max_num_logprobs=1)
    assert output.sampled_token_ids.dtype == torch.int32
    assert output.sampled_token_ids.tolist() == [[1, 1, 1], [2, -1, -1], [2, 0, -1]]
    assert output.logprobs_tensors.logprob_token_ids[[0, 3, 7], 1].tolist() == [1, 2, 0]
    edited = call(
        [[1, 1], [], [2, 3]],
        logits,
        output_token_ids=[[], [2], []],
        bad_words_token_ids={0: [[1, 1]]},
        no_penalties=False,
        prompt_token_ids=torch.full((3, 1), 4),
        presence_penalties=torch.tensor([0.0, 5.0, 0.0]),
        allowed_token_ids_mask=torch.tensor([[0, 0, 0, 0], [0, 0, 0, 0], [1, 0, 0, 0]]).bool(),
    )
    assert edited.sampled_token_ids.tolist() == [[1, 3, -1], [3, -1, -1], [2, 3, 3]]


def test_a_sampler_of_the_callers_gives_the_bonus_token():
    from vllm.v1.outputs import SamplerOutput
    from vllm.v1.sample.sampler import Sampler

    class Fixed(Sampler):
        def forward(self, logits, sampling_metadata, predict_bonus_token):
            return SamplerOutput(torch.tensor([[77], [88]]), None)

    output = call([[1], [1]], one_hot(1, 2), plain=Fixed())
    assert output.sampled_token_ids.tolist() == [[1, 77], [2, -1]]


def test_nan_gives_no_token_and_a_foreign_processor_an_error():
    from vllm.v1.sample.logits_processor import LogitsProcessors

    logits = one_hot(1, 1, 2, 2)
    logits[0, 3] = torch.nan
    assert call([[1], [1]], logits).sampled_token_ids.tolist() == [[-1, -1], [1, 2]]
    foreign = type("Foreign", (), {"is_argmax_invariant": lambda self: False})()
    with pytest.raises(ValueError, match="Foreign cannot see drafts"):
        call([[1], [1]], logits, logitsprocs=LogitsProcessors([foreign]))
