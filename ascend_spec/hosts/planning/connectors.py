"""Reads a config's KV connectors, and names those through which NaN could outlive its request."""

from typing import Any

from ascend_spec.hosts import traits

KV_POOL = "AscendStoreConnector"
# These keep no KV once a request has ended, and have been run.
_POINT_TO_POINT = (
    "MooncakeConnectorV1",
    "MooncakeConnectorV2",
    "MooncakeHybridConnector",
    "MooncakeLayerwiseConnector",
)


def connectors_of(config: Any) -> dict[str, dict[str, Any]]:
    """Returns each connector's extra config by its name, also inside a `MultiConnector`."""
    if (transfer := config.kv_transfer_config) is None:
        return {}
    found = {transfer.kv_connector: transfer.kv_connector_extra_config}
    for inner in transfer.kv_connector_extra_config.get("connectors", ()):
        found[inner.get("kv_connector")] = inner.get("kv_connector_extra_config") or {}
    return found


def unguarded_connectors(config: Any) -> list[str]:
    connectors = connectors_of(config)
    known = *_POINT_TO_POINT, KV_POOL, "MultiConnector"
    found = [f"the connector {name}" for name in connectors if name not in known]
    if (pool := connectors.get(KV_POOL)) is None:
        return found
    # In each of these, some KV is saved before the step's logits are known, or after its step.
    is_v1, is_layerwise = traits.V1_RUNNER.holds(), pool.get("use_layerwise")
    backend = str(pool.get("backend", "mooncake")).lower()
    saves_apart = {
        f"use_layerwise on {backend}": is_layerwise and (is_v1 or backend != "memcache"),
        "layerwise_num_shared_buffers": is_layerwise and pool.get("layerwise_num_shared_buffers"),
        "store_tp_size": "store_tp_size" in pool,
        "a pipeline": is_v1 and config.parallel_config.pipeline_parallel_size > 1,
        "no speculation": is_v1 and config.speculative_config is None,
    }
    return found + [f"the KV pool with {name}" for name, is_on in saves_apart.items() if is_on]
