"""`ascend-spec doctor vllm serve ...`, against the real host's parser and config."""

import json
import os
import shlex

import pytest

from ascend_spec.hosts.planning.features import run_on_this_release
from tests.checkpoints import checkpoint
from tests.support.engine import Engine
from tests.support.host import IS_V1, SLICES_FOR_THE_DRAFTER, extended_on_v2, on_v1

pytestmark = extended_on_v2
where_the_whole_suite_has_run = pytest.mark.skipif(
    "sharded sampling" not in run_on_this_release(), reason="`doctor` says that these never ran"
)

MTP = json.dumps({"method": "deepseek_mtp", "num_speculative_tokens": 3})


@pytest.fixture(scope="module")
def examine():
    def in_the_hosts_process(llm, words):
        from ascend_spec.tools.doctor.serve_command import check_command
        from ascend_spec.tools.launch.serve_command import ServeCommand

        command = ServeCommand.parse(words)
        os.environ.update(command.variables)
        return {found.topic: found.detail for found in check_command(command.engine_args())}

    def run(*words):
        # The host keeps what it has learnt from a config, so each command gets a process.
        with Engine(start=False) as process:
            return process.call(in_the_hosts_process, words)

    return run


@on_v1
@where_the_whole_suite_has_run
def test_a_recipe_as_it_stands_in_a_script(examine):
    script = f"""export VLLM_ASCEND_ENABLE_FLASHCOMM1=1\r
    # The decode side.
    VLLM_ASCEND_ENABLE_MLAPO=1 vllm serve {checkpoint("deepseek_w4a8")} \\\r
      --quantization ascend --dtype bfloat16 -tp 2 --enable-expert-parallel \\
      --speculative-config {shlex.quote(MTP)} --max-model-len 256 --max-num-seqs 4 \\
      --compilation-config '{{"cudagraph_mode": "FULL_DECODE_ONLY"}}'
    """
    found = examine(script)
    assert "sampled or argmax mtp drafts" in found["served"]
    assert ("the drafter's sequence parallelism" in found["served"]) == SLICES_FOR_THE_DRAFTER
    for feature in ("MLA", "W4A8_DYNAMIC", "full-decode graphs", "expert par", "FlashComm1"):
        assert feature in found["run in tests"]
    assert found["never run"] == "MLAPO"


def test_what_is_delegated_and_refused(examine):
    command = [
        "vllm",
        "serve",
        checkpoint("deepseek"),
        "--speculative-config",
        MTP,
        "--enforce-eager",
    ]
    entropy = {"rejection_sampler_config": {"enable_entropy_verify": True}}
    found = examine(*command, "--additional-config", json.dumps(entropy))
    assert found["delegated"] == "sampling, mtp drafts"
    assert "enable_entropy_verify" in found["plan"]
    assert "never run" not in found

    too_long = {"ascend_spec": {"draft_len_schedule": {"1": 4}}}
    found = examine(*command, "--additional-config", json.dumps(too_long))
    assert found["refused"].startswith("draft_len_schedule asks for 4 drafts")


@where_the_whole_suite_has_run
def test_sharded_sampling_by_either_name(examine):
    ours = ["--additional-config", json.dumps({"ascend_spec": {"sharded_sampling": True}})]
    flags = ["--speculative-config", MTP, "--enforce-eager", "-tp", "2"]
    flags += ours if IS_V1 else ["--enable-batch-sharded-sampling"]
    found = examine("vllm", "serve", checkpoint("deepseek"), *flags)
    assert "sharded sampling" in found["run in tests"]
    assert found["served"].startswith("sampling")


def test_a_missing_folder(examine):
    with pytest.raises(Exception, match="there is no folder /models/none"):
        examine("vllm", "serve", "/models/none")


def test_a_flag_that_vllm_lacks(examine):
    with pytest.raises(Exception, match="refuses the command: unrecognized arguments: --tipo"):
        examine("vllm", "serve", checkpoint("target"), "--tipo")
