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


def connectors_of(config: Any) -> list[str]:
    """Returns the connectors' names, also of those inside a `MultiConnector`."""
    return [*dict.fromkeys(name for name, _ in _settings_of(config))]


def unguarded_connectors(config: Any) -> list[str]:
    found, known = [], (*_POINT_TO_POINT, KV_POOL, "MultiConnector")
    for name, settings in _settings_of(config):
        if name not in known:
            found.append(f"the connector {name}")
        elif name == KV_POOL:
            found += [f"the KV pool with {cause}" for cause in _saves_apart(settings, config)]
    return [*dict.fromkeys(found)]


def publishes_layerwise_apart(backend: str) -> bool:
    """Returns whether the store publishes a block by a call of its own, after all its layers."""
    return backend == "memcache" or (backend == "mooncake" and traits.HAS_MOONCAKE_SESSIONS.holds())


def _settings_of(config: Any) -> list[tuple[str, dict[str, Any]]]:
    if (transfer := config.kv_transfer_config) is None:
        return []
    found = [(transfer.kv_connector, transfer.kv_connector_extra_config)]
    for _, settings in found:  # It grows by each connector's own.
        for inner in settings.get("connectors", ()):
            found.append((inner.get("kv_connector"), inner.get("kv_connector_extra_config") or {}))
    return found


def _saves_apart(pool: dict[str, Any], config: Any) -> list[str]:
    """Returns the settings with which the pool saves KV whose logits no guard has seen."""
    is_layerwise, backend = pool.get("use_layerwise"), str(pool.get("backend", "mooncake")).lower()
    causes = {
        f"use_layerwise on {backend}": is_layerwise and not publishes_layerwise_apart(backend),
        "layerwise_num_shared_buffers": is_layerwise and pool.get("layerwise_num_shared_buffers"),
        "a pooling model": config.model_config.runner_type == "pooling",
    }
    return [name for name, is_on in causes.items() if is_on]
