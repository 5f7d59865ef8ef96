"""`vllm serve` with a real model pair, through the `openai` client."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from tests.support.host import on_v1
from tests.support.server import SMALL_AND_EAGER, serve

# Every host is also served with a tiny model, in test_faults_over_http.
pytestmark = [on_v1, pytest.mark.extended]

TARGET, DRAFTER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
QUESTION = "Name three rivers in Europe."
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "coastal": {"type": "boolean"}},
    "required": ["city", "coastal"],
    "additionalProperties": False,
}


def downloaded(name):
    """File by file, as some mirrors do not list a model's files for later hub clients."""
    files = ("config", "generation_config", "tokenizer", "tokenizer_config")
    for file in files:
        hf_hub_download(name, f"{file}.json")
    return str(Path(hf_hub_download(name, "model.safetensors")).parent)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = {
        "method": "draft_model",
        "model": downloaded(DRAFTER),
        "num_speculative_tokens": 3,
        "draft_sample_method": "probabilistic",
    }
    flags = ["--speculative-config", json.dumps(config), "--dtype", "float32"]
    flags += ["--max-model-len", "256", "--max-num-seqs", "4", "--max-num-batched-tokens", "64"]
    flags += [
        "--structured-outputs-config",
        '{"backend": "xgrammar", "disable_any_whitespace": true}',
    ]
    with serve(
        downloaded(TARGET),
        *SMALL_AND_EAGER,
        *flags,
        log_file=tmp_path_factory.mktemp("serve") / "log",
        afresh=True,
    ) as server:
        yield server


def chat(server, question=QUESTION, **params):
    messages = [{"role": "user", "content": question}]
    params = {"max_tokens": 16, "temperature": 0, **params}
    return server.client.chat.completions.create(model=server.model, messages=messages, **params)


def test_greedy_text_equals_transformers_streamed_or_not(server, oracle):
    expected = oracle.chat(server.model, QUESTION, 16)
    assert chat(server).choices[0].message.content == expected
    pieces = [chunk.choices[0].delta.content or "" for chunk in chat(server, stream=True)]
    assert len(pieces) > 3
    assert "".join(pieces) == expected


def test_json_under_a_schema(server):
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}
    params = {"response_format": schema, "temperature": 1, "seed": 1, "max_tokens": 40}
    (choice,) = chat(server, "Describe a city as JSON.", **params).choices
    answer = json.loads(choice.message.content)
    assert answer["city"] in ("Oslo", "Lima")
    assert isinstance(answer["coastal"], bool)
    assert "NaN" not in server.log_file.read_text()


def test_min_p_and_logit_bias(server):
    greedy = chat(server, max_tokens=8).choices[0].message.content
    only_the_best = chat(server, max_tokens=8, temperature=2, seed=1, extra_body={"min_p": 1.0})
    assert only_the_best.choices[0].message.content == greedy
    forced = chat(server, max_tokens=6, temperature=1, logit_bias={"17": 100})
    assert forced.choices[0].message.content == "!" * 6


def test_acceptance_counters(server):
    chat(server)
    drafts, drafted, accepted, by_position = (
        server.metric(f"vllm:spec_decode_num_{name}_total")
        for name in ("drafts", "draft_tokens", "accepted_tokens", "accepted_tokens_per_pos")
    )
    assert 0 < accepted == by_position <= drafted <= 3 * drafts
    assert "drafts: draft_model, sampled" in server.log_file.read_text()
