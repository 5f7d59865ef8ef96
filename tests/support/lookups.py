"""Holds an engine's looked-up drafts against the reference, on the text that each request had."""

from ascend_spec.ops import reference
from tests.support import probes
from tests.support.engine import sampling_params

WINDOW = 1536  # Of the tests' engines.


def generate(llm, prompts, params):
    """Returns each request's whole text as tokens, by its place in the order of arrival."""
    results = llm.generate(prompts, [sampling_params(**each) for each in params], use_tqdm=False)
    return {
        int(result.request_id): [*result.prompt_token_ids, *result.outputs[0].token_ids]
        for result in results
    }


def drafted_for(engine, prompts, params):
    """Returns the texts, and what `probes.record_lookups` has kept of their steps."""
    texts = engine.call(generate, prompts, [{"ignore_eos": True, **each} for each in params])
    first, *others = engine.on_workers(probes.recorded, "lookups")
    assert all(entries == first for entries in others), "the ranks drafted different tokens"
    # A step that was under way when its request ended drafts for a text that is cut.
    return texts, [entry for entry in first if entry["end"] <= len(texts.get(entry["request"], ()))]


def assert_as_the_reference(texts, entries):
    assert any(entry["shape"].lookups or entry["may_replace"] for entry in entries)
    for entry in entries:
        context, count = texts[entry["request"]][: entry["end"]], entry["shape"].lookups
        expected = reference.look_up(context, entry["own"], count, WINDOW, entry["may_replace"])
        assert entry["drafts"] == expected, (entry, context)
