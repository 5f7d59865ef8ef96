"""Prompt files: Spec-Bench, MT-Bench, chat messages, ShareGPT, CSV and plain text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ascend_spec.acceptance.records import BadLine, csv_records, folded, json_records
from ascend_spec.tools import ToolError
from ascend_spec.tools.text import read_text

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
NO_CATEGORY = "(none)"

_FIELDS = ("messages", "conversations", "turns", "prompt", "question", "text")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant"}


@dataclass(frozen=True)
class Prompt:
    messages: list[dict[str, str]]
    category: str = NO_CATEGORY


def read_prompts(path: Path) -> list[Prompt]:
    try:
        prompts = [_prompt(line, record) for line, record in _records(path, read_text(path))]
    except BadLine as error:
        raise ToolError(f"{path}, {error}.") from error
    if not prompts:
        raise ToolError(f"{path} holds no prompts.")
    return prompts


def _records(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    suffix, first_line = path.suffix.lower(), text.lstrip().partition("\n")[0]
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\{\s*"|\[\s*[{"])', text):
        return json_records(text)
    # A spreadsheet saves its "Unicode text" with tabs, as .txt.
    tabbed = "\t" in first_line and any(cell in _FIELDS for cell in first_line.lower().split("\t"))
    if suffix in (".csv", ".tsv") or tabbed:
        return csv_records(text, _FIELDS)
    return (
        (line, content) for line, content in enumerate(text.split("\n"), start=1) if content.strip()
    )


def _prompt(line: int, record: Any) -> Prompt:
    record = folded(record) if isinstance(record, dict) else {"prompt": record}
    present = [name for name in _FIELDS if name in record]
    if not present:
        raise BadLine(line, f"expected one of the keys {', '.join(_FIELDS)}")
    name = next((name for name in present if record[name]), present[0])
    value = record[name]
    if isinstance(value, str) and name in _FIELDS[:3] and re.match(r'\s*\[\s*[{"]', value):
        try:
            value = [turn for _, turn in json_records(value)]  # A list in a CSV cell.
        except BadLine as error:
            raise BadLine(line, f"{name} is not a JSON list") from error
    if isinstance(value, list) and value and isinstance(value[0], dict):
        messages = _up_to_last_question(line, [_message(line, turn) for turn in value])
    else:
        # Later turns of a benchmark answer replies that the file does not hold.
        first = value[0] if isinstance(value, list) and value else value
        messages = [{"role": "user", "content": _text(line, name, first)}]
    if not messages[-1]["content"]:
        raise BadLine(line, f"{name} is empty")
    category = record.get("category")
    return Prompt(messages, ("" if category is None else str(category).strip()) or NO_CATEGORY)


def _message(line: int, turn: Any) -> dict[str, str]:
    turn = folded(turn) if isinstance(turn, dict) else {}
    role = turn.get("role", turn.get("from"))
    if not isinstance(role, str):
        raise BadLine(line, "a message has no role")
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        content = "\n".join(_text(line, "a message's part", part.get("text")) for part in content)
    role = role.strip().casefold()
    return {"role": _ROLES.get(role, role), "content": _text(line, "a message's content", content)}


def _up_to_last_question(line: int, messages: list[dict[str, str]]) -> list[dict[str, str]]:
    while messages and messages[-1]["role"] != "user":
        messages.pop()
    if not messages:
        raise BadLine(line, "no message is from the user")
    return messages


def _text(line: int, name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise BadLine(line, f"{name} must be text, got {type(value).__name__}")
    return value.strip()
