"""What cannot work stops the start, and what is delegated or mapped is said in the log."""

import pytest

from ascend_spec.hosts import traits
from ascend_spec.hosts.releases import Releases
from tests.checkpoints import checkpoint
from tests.support.engine import Engine, EngineError, engine_args, speculating, with_graphs
from tests.support.host import on_v1, on_v2, only_with, with_our_sp

SCHEDULE = {"draft_len_schedule": {"2": 3}}
AUTO = {"draft_len_schedule": "auto"}
MOE_RANKS = {"model": "moe_target", "data_parallel_size": 2}
LM_HEAD_TP = {"additional_config": {"finegrained_tp_config": {"lmhead_tensor_parallel_size": 2}}}
O_PROJ_TP = {"additional_config": {"finegrained_tp_config": {"oproj_tensor_parallel_size": 2}}}
LOOKUP = {"lookup_drafts": 1}
SHARDED = {"sharded_sampling": True}
ENTROPY = {"rejection_sampler_config": {"enable_entropy_verify": True}}
BLOCK = {"rejection_sampler_config": {"enable_block_verify": True}}
BY_BATCH = {"num_speculative_tokens_per_batch_size": [(1, 4, 2)]}


def only_v1(*case):
    return pytest.param(*case, marks=on_v1)


def only_our_sp(*case):
    return pytest.param(*case, marks=with_our_sp)


def only_v2(*case):
    return pytest.param(*case, marks=on_v2)


@pytest.mark.parametrize(
    ("message", "options", "settings", "args"),
    [
        ("asks for 4 drafts", {"draft_len_schedule": {"2": 4}}, {}, {}),
        (
            "needs the plugin's sampler",
            {"verification": "coupled"},
            {},
            {"additional_config": ENTROPY},
        ),
        ("num_speculative_tokens may be 255 at most", {}, {"drafts": 256}, {"max_num_seqs": 1}),
        only_v1("FULL, .* Use FULL_DECODE_ONLY", SCHEDULE, {}, with_graphs("FULL", [4])),
        only_v1("lmhead_tensor_parallel_size", SCHEDULE, {}, MOE_RANKS | LM_HEAD_TP),
        only_v2("oproj_tensor_parallel_size, which needs a full", AUTO, {}, MOE_RANKS | O_PROJ_TP),
        only_v1(
            "would cost the drafter its full graphs",
            AUTO,
            {"method": "dflash"},
            with_graphs("FULL_DECODE_ONLY", [4]),
        ),
        only_our_sp(
            "a MoE drafter under data parallelism",
            {"drafter_sp": "on"},
            {},
            {
                "model": "moe_target",
                "data_parallel_size": 2,
                "tensor_parallel_size": 2,
                "enable_expert_parallel": True,
                "additional_config": {"enable_flashcomm1": True},
            },
        ),
        only_v1("15 at most on a hybrid", {}, {"drafts": 16}, {"model": "qwen3_5"}),
        only_v1("parallel_drafting", SCHEDULE, {"parallel_drafting": True}, {}),
        only_v1("needs --tensor-parallel-size", SHARDED, {}, {}),
        only_v1("with LoRA", SHARDED, {}, {"tensor_parallel_size": 2, "enable_lora": True}),
        only_v1("needs the plugin's sampler", SHARDED, {}, {"additional_config": ENTROPY}),
        only_v2("use --enable-batch-sharded-sampling", SHARDED, {}, {}),
        only_our_sp("needs FlashComm1", {"drafter_sp": "on"}, {}, {}),
        only_v1(
            "enable_block_verify means",
            {"verification": "coupled"},
            {},
            {"additional_config": BLOCK},
        ),
        only_v2(
            '"block" means', {"verification": "coupled"}, {"rejection_sample_method": "block"}, {}
        ),
        only_v2("are both set", SCHEDULE, BY_BATCH, {}),
        pytest.param(
            "cannot work with num_speculative_tokens_per_batch_size",
            *(SCHEDULE, BY_BATCH, {}),
            marks=[on_v1, only_with(traits.HAS_LENGTH_BY_BATCH_SIZE)],
        ),
        ("For 3 passes .* set num_speculative_tokens to 7", {"lookup_drafts": 4}, {}, {}),
        ("lookup_drafts cannot work with the host's ngram", LOOKUP, {"method": "ngram"}, {}),
        ("lookup_drafts needs the plugin's sampler", LOOKUP, {}, {"additional_config": ENTROPY}),
        only_v1("lookup_drafts .* parallel_drafting", LOOKUP, {"parallel_drafting": True}, {}),
        only_v1("lookup_drafts .* FULL", LOOKUP, {"method": "dflash"}, with_graphs("FULL", [4])),
        only_v2("does its own sequence parallelism", {"drafter_sp": "on"}, {}, {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusal(message, options, settings, args):
    def configure():
        from vllm import EngineArgs

        additional = {**args.get("additional_config", {}), "ascend_spec": options}
        model = checkpoint(args.get("model", "target"))
        stated = engine_args(
            **speculating(**{"method": "eagle3"} | settings) | args | {"model": model}
        )
        EngineArgs(**{**stated, "additional_config": additional}).create_engine_config()
        raise AssertionError("accepted")

    checkpoint("target")
    with pytest.raises(EngineError, match=f"(Error:|error,) ascend_spec: .*{message}"):
        Engine(before=configure)


@pytest.mark.parametrize(
    ("settings", "args", "said"),
    [
        only_v1({}, {"additional_config": BLOCK}, "that figure came from bias"),
        pytest.param(
            {"rejection_sample_method": "block", "draft_sample_method": "greedy"},
            {},
            "accepts more with draft_sample_method",
            marks=only_with(Releases(25)),
        ),
    ],
)
def test_the_hosts_own_way_to_ask_for_block_verification(settings, args, said):
    with Engine(**speculating("eagle3", **settings), **args) as engine:
        assert "rule: block" in engine.log
        assert said in engine.log
