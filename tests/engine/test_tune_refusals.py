"""`tune` starts one engine, and so refuses a model that other engines hold a part of."""

import pytest

from ascend_spec.tools import ToolError
from ascend_spec.tools.launch.serve_command import ServeCommand
from ascend_spec.tools.tune.engine import one_replica
from tests.checkpoints import checkpoint


def replica_of(model, *flags):
    words = ["vllm", "serve", checkpoint(model), "-sc", '{"method": "ngram"}', *flags]
    return one_replica(ServeCommand.parse(words), [])[0]


@pytest.mark.parametrize(
    ("model", "flags"), [("deepseek", ["-dp", "4", "-dpl", "1"]), ("target", ["--nnodes", "2"])]
)
def test_a_model_that_is_spread_is_refused_with_the_way_that_works(model, flags):
    with pytest.raises(ToolError, match="give --url"):
        replica_of(model, *flags)


def test_one_replica_of_a_dense_model_is_whole():
    assert replica_of("target", "-dp", "4").data_parallel_size == 1
