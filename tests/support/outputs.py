"""The host's own output of a step, for tests that have no engine."""

from dataclasses import fields

from vllm.v1.outputs import ModelRunnerOutput


def runner_output(**tokens):
    """Each request's sampled tokens, by its id."""
    given = {"req_ids": [*tokens], "sampled_token_ids": [*tokens.values()]}
    if "req_id_to_index" in {field.name for field in fields(ModelRunnerOutput)}:
        given["req_id_to_index"] = {name: index for index, name in enumerate(tokens)}
    return ModelRunnerOutput(**given)
