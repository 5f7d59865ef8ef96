"""Prompt files give the same prompts however they were saved, or an error that says where."""

import gzip
import json
import tracemalloc

import pytest

from ascend_spec.tools import ToolError
from ascend_spec.tools.acceptance.prompts import BUILT_IN, Prompt, digest, mixed, read_prompts

TEXTS = ["你好, 请介绍一下长城", 'Say "hi"; twice']
TRADITIONAL = "請介紹一下長城的歷史與文化。"
BIG5 = TRADITIONAL.encode("big5")
CSV = 'category,prompt\nzh,"你好, 请介绍一下长城"\nen,"Say ""hi""; twice"\n'


def lines(make):
    return "".join(json.dumps(make(text), ensure_ascii=False) + "\n" for text in TEXTS)


def sharegpt(text):
    return {"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "ok"}]}


FORMS = {
    "spec_bench.jsonl": lines(lambda text: {"question_id": 1, "turns": [text, "and then?"]}),
    "messages.jsonl": lines(lambda text: {"messages": [{"role": "User", "content": text}]}),
    "parts.jsonl": lines(
        lambda text: {"messages": [{"role": "user", "content": [{"text": text}]}]}
    ),
    "upper_case.txt": lines(lambda text: {"PROMPT": text}),
    "strings.jsonl": lines(str),
    "sharegpt.json": json.dumps(list(map(sharegpt, TEXTS)), indent=2, ensure_ascii=False),
    "batch.jsonl": lines(
        lambda text: {"custom_id": "1", "body": {"messages": [{"role": "user", "content": text}]}}
    ),
    "alpaca.jsonl": lines(lambda text: {"instruction": text, "input": "", "output": "ok"}),
    "plain.txt": "\n".join(TEXTS),
    "sheet.csv": CSV,
    "titled.CSV": 'My prompts;\n;\n Prompt ;id\n你好, 请介绍一下长城;1\n"Say ""hi""; twice";2\n',
    "unicode_text.txt": "id\tprompt\n" + "".join(f"1\t{text}\n" for text in TEXTS),
}
SAVINGS = {
    "utf-8": lambda text: text.encode(),
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "gbk": lambda text: text.encode("gbk"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", FORMS)
def test_every_form_and_saving(tmp_path, name, saving):
    (path := tmp_path / name).write_bytes(SAVINGS[saving](FORMS[name]))
    assert [prompt.messages for prompt in read_prompts(path)] == [
        [{"role": "user", "content": text}] for text in TEXTS
    ]


def test_categories_and_western_accents(tmp_path):
    (path := tmp_path / "p.csv").write_bytes("Category,text\ncafé,Déjà vu\n,b\n".encode("cp1252"))
    found = [(prompt.category, prompt.messages[0]["content"]) for prompt in read_prompts(path)]
    assert found == [("café", "Déjà vu"), ("(none)", "b")]
    assert len({prompt.category for prompt in read_prompts(BUILT_IN)}) == 4


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", b'{"prompt": "a"}\n\n{"prompt": "b\n', "line 3: not valid JSON"),
        ("p.jsonl", b'\n{"input": "b"}', "line 2: expected one of the keys"),
        ("p.json", b'[\n\n{"prompt": 5}\n]', "line 3: prompt must be text"),
        ("p.jsonl", b'{"turns": [" "]}', "line 1: turns is empty"),
        (
            "p.jsonl",
            b'{"messages": [{"role": "system", "content": "a"}]}',
            "no message is from the user",
        ),
        ("p.csv", b"prompt\nyes, no\n", "line 2: more cells than the header"),
        ("p.csv", b'prompt\n"open\n', "line 2: not valid CSV"),
        ("p.csv", b"a,b\n1,2\n", "no header names one of the columns"),
        ("p.csv", b"prompt\n", "holds no prompts"),
        ("p.txt", b"\xef\xbb\xbf \n", "is empty"),
        ("p.txt", BIG5, "--encoding big5"),
    ],
)
def test_errors_name_the_file_the_line_and_the_cause(tmp_path, name, content, message):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(ToolError, match=f"{name}.*{message}"):
        read_prompts(path)


def test_another_encoding_by_name(tmp_path):
    (path := tmp_path / "p.txt").write_bytes(BIG5)
    assert read_prompts(path, "big5")[0].messages[0]["content"] == TRADITIONAL
    with pytest.raises(ToolError, match="cannot be read as big6"):
        read_prompts(path, "big6")


@pytest.mark.parametrize(
    "text", ["a\xa0b, from\xa0a\xa0page", "é ü ö ä ß", "😀 ∑∫√ ┌─┐", "x = {}[]();"]
)
def test_utf_8_is_not_taken_for_another_encoding(tmp_path, text):
    (path := tmp_path / "p.txt").write_text(text, "utf-8")
    assert read_prompts(path)[0].messages[0]["content"] == text


def test_a_real_chat_log(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    dialogue = [
        {"role": "user", "content": "weather?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "rain", "tool_call_id": "1"},
    ]
    records = [
        {
            "messages": [*dialogue, {"role": "assistant", "content": "wet"}],
            "tools": [{"name": "f"}],
        },
        {"conversations": []},
        {"instruction": "Sum", "input": "1 2", "context": "Maths", "system": "Be brief", "n": 2},
        {"prompt": "a", "temperature": "0,5", "top_p": 0.9, "max_completion_tokens": 7.0},
        {"prompt": "a", "temperature": "hot"},
    ]
    (path := tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, records)))
    notes = []
    with_tools, alpaca, warm = read_prompts(path, note=notes.append)
    assert with_tools.messages == [dialogue[0], dialogue[1] | {"content": ""}, dialogue[2]]
    assert with_tools.tools == [{"type": "function", "function": {"name": "f"}}]
    assert [turn["content"] for turn in alpaca.messages] == ["Be brief", "Maths\n\nSum\n\n1 2"]
    assert warm.sampling == {"temperature": 0.5, "top_p": 0.9, "max_tokens": 7}
    assert "Skipped 2 of 5 records as unusable. The first is line 2" in notes[0]
    assert notes[1].endswith("not sent: n.")


def test_a_sample_is_seeded_and_takes_each_category():
    prompts = [Prompt([{"content": str(i)}], "ab"[i < 3]) for i in range(60)]
    first, again, other = (
        [prompts[place] for place in mixed([p.category for p in prompts], seed)[:6]]
        for seed in (1, 1, 2)
    )
    assert sorted(prompt.category for prompt in first) == list("aaabbb")
    assert first == again != other
    assert digest(first) == digest(first[::-1]) != digest(other)


TABLE = "prompt,tokens\nHi,1\nHo,2\n"


@pytest.mark.parametrize(
    "text", [TABLE, f"{TABLE}Total,3\n", f"{TABLE}Total (2 rows),\n", f"```csv\n{TABLE}```\n"]
)
@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
def test_only_a_tables_own_rows_are_prompts(tmp_path, text, name):
    (tmp_path / name).write_bytes((gzip.compress if name.endswith("gz") else bytes)(text.encode()))
    assert [p.messages[0]["content"] for p in read_prompts(tmp_path / name)] == ["Hi", "Ho"]


def test_words_after_a_fenced_table_are_not_sent(tmp_path):
    (tmp_path / "a.csv").write_text(f"```csv\n{TABLE}```\nHope it helps\n")
    with pytest.raises(ToolError, match="line 6: text follows"):
        read_prompts(tmp_path / "a.csv")


def test_a_small_sample_of_a_large_file_takes_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("ascend_spec.tools.files._LARGEST_AT_ONCE", 1 << 20)
    record = {"conversations": [{"from": "human", "value": "x" * 20_000}]}
    (path := tmp_path / "a.json").write_text(json.dumps([record] * 2000))
    tracemalloc.start()
    sample, peak = read_prompts(path, choose=lambda _: range(4)), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(sample), peak < path.stat().st_size / 2) == (4, True)
