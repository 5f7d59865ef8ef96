"""Prompt files give the same prompts however they were saved, or an error that says where."""

import json

import pytest

from ascend_spec.acceptance.prompts import BUILT_IN, read_prompts
from ascend_spec.tools import ToolError

TEXTS = ["你好, 请介绍一下长城", 'Say "hi"; twice']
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
        ("p.jsonl", b'{"prompt": "a"}\n{"input": "b"}', "line 2: expected one of the keys"),
        ("p.json", b'[\n{"prompt": "a"},\n{"prompt": 5}\n]', "line 3: prompt must be text"),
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
        ("p.txt", "é ü ö ä ß\nok ".encode() + b"\xff", "line 2: unknown encoding"),
    ],
)
def test_errors_name_the_file_the_line_and_the_cause(tmp_path, name, content, message):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(ToolError, match=f"{name}.*{message}"):
        read_prompts(path)
