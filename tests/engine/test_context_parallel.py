"""A request's context on two ranks, with the command as the recipes have it."""

import pytest

from tests.support import shapes
from tests.support.engine import Engine
from tests.support.features import runs
from tests.support.host import on_v2
from tests.support.shapes import InProcess, drafting, model_args

pytestmark = [on_v2, pytest.mark.extended]
PCP = {"prefill_context_parallel_size": 2, "enable_expert_parallel": True}
DCP = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}


@pytest.mark.parametrize(
    ("model", "method", "args"),
    [
        pytest.param("deepseek", "mtp", DCP, id="DCP", marks=runs("decode context parallelism")),
        pytest.param(
            "deepseek_v32", "mtp", PCP, id="PCP, sparse", marks=runs("prefill context parallelism")
        ),
        pytest.param("v4_dspark", "dspark", PCP, id="PCP, V4"),
    ],
)
def test_promises(model, method, args):
    speculation = drafting(method, sampled=False, model=model)
    with Engine(**model_args(model), **speculation, **args) as engine:
        deployment, tolerance = InProcess(engine), shapes.MLA_PREFILL
        shapes.assert_promises(deployment, model, "coupled", tolerance=tolerance)
        assert shapes.drafts_are_sampled(deployment)
        assert ("rule: coupled" in engine.log) == (args is PCP)
