"""Prefill and decode apart, through the host's own connectors. Only the transfer engine is ours."""

import pytest

from tests.engine.test_clusters import DP2, FULL, ONE_FRONT_END, RECOMPUTE, cluster
from tests.engine.test_model_families import DSA_CP, EP2, SPLIT_BY_TOKEN
from tests.support import shapes
from tests.support.features import runs
from tests.support.host import IS_V1, oldest_and_newest, on_v2
from tests.support.proxy import proxy
from tests.support.server import first_of_free_ports
from tests.support.shapes import OverHttp, drafting

pytestmark = oldest_and_newest
EXTENDED = pytest.mark.extended
SIZES = {"tp": "tensor", "dp": "data", "pp": "pipeline"}


def pair(name, connector, *marks, model="deepseek", method="mtp", prefill=None, decode=RECOMPUTE):
    marks = [*marks, runs(f"the connector {connector}")]
    return pytest.param(connector, model, method, (prefill or {}, decode), id=name, marks=marks)


def connected(connector, sides):
    sizes = [
        {f"{short}_size": side.get(f"{kind}_parallel_size", 1) for short, kind in SIZES.items()}
        for side in sides
    ]
    shared = {"kv_connector": connector}
    shared["kv_connector_extra_config"] = dict(zip(("prefill", "decode"), sizes, strict=True))
    return [
        side | {"kv_transfer_config": shared | {"kv_role": role, "kv_port": first_of_free_ports()}}
        for side, role in zip(sides, ("kv_producer", "kv_consumer"), strict=True)
    ]


@pytest.mark.parametrize(
    ("connector", "model", "method", "sides"),
    [
        pair("plain", "MooncakeConnectorV1", *[EXTENDED] * (not IS_V1)),
        pair("layerwise", "MooncakeLayerwiseConnector", EXTENDED),
        pair(
            *("a pipeline prefills", "MooncakeConnectorV1", EXTENDED, runs("pipeline parallelism")),
            prefill={"pipeline_parallel_size": 2},
        ),
        pair(
            *("sparse CP prefills", "MooncakeConnectorV1", EXTENDED, *SPLIT_BY_TOKEN),
            model="deepseek_v32",
            prefill=EP2 | DSA_CP,
        ),
        pair(
            *("V4", "MooncakeHybridConnector", EXTENDED),
            model="v4",
            prefill={"disable_hybrid_kv_cache_manager": False},
            decode={"disable_hybrid_kv_cache_manager": False} | RECOMPUTE,
        ),
        pair(
            *("V4 with DSpark, DP and graphs", "MooncakeConnectorV2", EXTENDED, on_v2),
            model="v4_dspark",
            method="dspark",
            decode=RECOMPUTE | DP2 | ONE_FRONT_END | FULL,
        ),
    ],
)
def test_promises(tmp_path, connector, model, method, sides):
    speculation, nodes = drafting(method, model=model), connected(connector, sides)
    with (
        cluster(tmp_path, nodes, "coupled", speculation, model) as (prefill, decode),
        proxy(prefill.url, decode.url, is_layerwise="Layerwise" in connector) as url,
    ):
        deployment, tolerance = OverHttp([url], [decode]), shapes.MLA_PREFILL
        shapes.assert_promises(deployment, model, "coupled", tolerance=tolerance)
        assert decode.metric("vllm:external_prefix_cache_hits_total") > len(shapes.PROMPTS[3])
