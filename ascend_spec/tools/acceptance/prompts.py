"""Reads prompt files: benchmarks, chat logs, OpenAI batches, Alpaca, CSV and plain text."""

import hashlib
import itertools
import json
import math
import pickle
import random
import re
import sys
import tempfile
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

from ascend_spec.tools import ToolError
from ascend_spec.tools.acceptance.records import (
    FENCE,
    BadLine,
    csv_records,
    folded,
    json_records,
    lines_in,
)
from ascend_spec.tools.files import text_pieces

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
NO_CATEGORY = "(none)"

_FIELDS = ("messages", "conversations", "turns", "prompt", "question", "instruction", "text")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant"}
_ROLES |= {"function_call": "assistant", "observation": "tool"}
_SAMPLING = {
    **dict.fromkeys(("temperature", "top_p", "min_p"), float),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "repetition_penalty"), float),
    **dict.fromkeys(("top_k", "max_tokens", "max_completion_tokens", "seed"), int),
}
_NOT_SENT = ("response_format", "structured_outputs", "tool_choice", "logit_bias", "n", "functions")
_GUESSES = {"gb18030": "GBK", "cp1252": "Windows-1252"}


@dataclass(frozen=True)
class Prompt:
    messages: list[dict[str, Any]]
    category: str = NO_CATEGORY
    sampling: dict[str, Any] = field(default_factory=dict)
    tools: list[Any] | None = None

    @property
    def description(self) -> str:
        """Returns words for a message, which must not quote it."""
        return (
            f"a prompt of {sum(len(str(turn['content'])) for turn in self.messages):,} characters"
        )

    @property
    def digest(self) -> bytes:
        """Returns a hash of its text, which is the same whatever it is sampled with."""
        return hashlib.sha256(json.dumps([self.messages, self.tools]).encode()).digest()

    @property
    def name(self) -> str:
        """Returns a name for reports, from which neither its text nor `digest` follows."""
        return hashlib.sha256(self.digest).hexdigest()[:12]


def read_prompts(
    path: Path,
    encoding: str | None = None,
    note: Callable[[str], None] = lambda text: None,
    choose: Callable[[list[str]], Sequence[int]] = lambda categories: range(len(categories)),
) -> list[Prompt]:
    """Returns those whose places `choose` gives, from all their categories.

    They wait in a temporary file until then, so that a small sample takes little memory.
    """
    with tempfile.TemporaryFile() as spool:
        offsets, categories = [], []
        for prompt in _prompts_in(path, encoding, note):
            offsets.append(spool.tell())
            categories.append(sys.intern(prompt.category))
            pickle.dump(prompt, spool)

        def load(place: int) -> Prompt:
            spool.seek(offsets[place])
            return pickle.load(spool)

        return [*map(load, choose(categories))]


def _prompts_in(path: Path, encoding: str | None, note: Callable[[str], None]) -> Iterator[Prompt]:
    total, skipped, first_fault, not_sent = 0, 0, "", set[str]()
    with text_pieces(path, encoding) as (pieces, read_as):
        try:
            for line, found in _records(path, pieces):
                total, record = total + 1, _flattened(found)
                not_sent.update(name for name in _NOT_SENT if record.get(name))
                try:
                    yield _prompt(line, record)
                except BadLine as error:
                    skipped, first_fault = skipped + 1, first_fault or str(error)
        except BadLine as error:
            raise ToolError(f"{path}, {error}.") from error
    if total == skipped:
        raise ToolError(f"{path}, {first_fault}." if skipped else f"{path} holds no prompts.")
    if skipped:
        note(f"Skipped {skipped} of {total} records as unusable. The first is {first_fault}.")
    if not_sent:
        note(f"These fields of the records are not sent: {', '.join(sorted(not_sent))}.")
    if read_as in _GUESSES and not encoding:
        note(f"{path} was read as {_GUESSES[read_as]}. If it is not, give --encoding.")


def mixed(categories: Sequence[str], seed: int) -> list[int]:
    """Returns the prompts' places in a seeded order in which categories take turns.

    Any first part is then a fair sample.
    """
    groups, draw = defaultdict(list), random.Random(seed)
    for place in draw.sample(range(len(categories)), len(categories)):
        groups[categories[place]].append(place)
    turns = (turn for group in groups.values() for turn in enumerate(group))
    return [place for _, place in sorted(turns, key=lambda turn: turn[0])]


def digest(prompts: Sequence[Prompt]) -> str:
    """Returns a digest that is the same for the same prompts, in any order and file format."""
    distinct = sorted({json.dumps(astuple(prompt), sort_keys=True) for prompt in prompts})
    return f"{len(distinct)}, sha256 {hashlib.sha256(str(distinct).encode()).hexdigest()[:12]}"


def _records(path: Path, pieces: Iterator[str]) -> Iterator[tuple[int, Any]]:
    first = next(pieces, "")
    start, pieces = (
        re.sub(rf"^\s*({FENCE})?\s*", "", first[:100_000]),
        itertools.chain([first], pieces),
    )
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\{\s*"|\[\s*[{"]', start):
        return json_records(pieces)
    # A spreadsheet saves its "Unicode text" with tabs, as .txt. A pipe has no name at all.
    cells = re.split("[\t,;]", start.partition("\n")[0].lower().replace('"', ""))
    is_a_header = (
        cells[1:] and any(cell in _FIELDS for cell in cells) and all(len(c) < 32 for c in cells)
    )
    if suffix in (".csv", ".tsv") or is_a_header:
        return csv_records(lines_in(pieces), _FIELDS)
    lines = enumerate(lines_in(pieces), start=1)
    return ((line, text) for line, text in lines if not re.fullmatch(f"({FENCE})?", text.strip()))


def _flattened(record: Any) -> dict[str, Any]:
    """Returns a record as one dict, merging in "body", where an OpenAI batch has its request."""
    record = folded(record) if isinstance(record, dict) else {"prompt": record}
    return record | folded(record["body"]) if isinstance(record.get("body"), dict) else record


def _prompt(line: int, record: dict[str, Any]) -> Prompt:
    present = [name for name in _FIELDS if name in record]
    if not present:
        raise BadLine(line, f"expected one of the keys {', '.join(_FIELDS)}")
    name = next((name for name in present if record[name]), present[0])
    value = record[name]
    if isinstance(value, str) and name in _FIELDS[:3] and re.match(r'\s*\[\s*[{"]', value):
        try:
            value = [turn for _, turn in json_records([value])]  # A list in a CSV cell.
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
    # Alpaca's task has its input after it, and a question its context before.
    if name == "instruction" and record.get("input"):
        messages[-1]["content"] += f"\n\n{_text(line, 'input', record['input'])}"
    if context := record.get("context"):
        parts = context if isinstance(context, list) else [context]
        parts = [_text(line, "context", part) for part in parts]
        messages[-1]["content"] = "\n\n".join([*parts, messages[-1]["content"]])
    system = record.get("system") or record.get("system_prompt")
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(line, "system", system)})
    category = str("" if record.get("category") is None else record["category"]).strip()
    return Prompt(messages, category or NO_CATEGORY, _sampling(line, record), _tools(line, record))


def _sampling(line: int, record: dict[str, Any]) -> dict[str, Any]:
    sampling: dict[str, Any] = {"stop": record["stop"]} if record.get("stop") else {}
    for name, kind in _SAMPLING.items():
        if (given := record.get(name)) not in (None, ""):
            # A comma can only be a decimal one, except in a count.
            text = unicodedata.normalize("NFKC", str(given)).replace(
                ",", "." if kind is float else ","
            )
            try:
                if not math.isfinite(float(text)):
                    raise ValueError
                value = kind(float(text) if "." in text else text)
            except (ValueError, TypeError, OverflowError) as error:
                raise BadLine(line, f"{name} must be a number, got {given!r:.40}") from error
            sampling[name.replace("_completion", "")] = value
    return sampling


def _tools(line: int, record: dict[str, Any]) -> list[Any] | None:
    tools = record.get("tools") or []
    try:  # ShareGPT and CSV hold them as text.
        tools = [tool for _, tool in json_records([tools])] if isinstance(tools, str) else tools
    except BadLine:
        tools = None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadLine(line, "tools is not a JSON list of objects")
    whole = [
        tool if "function" in tool else {"type": "function", "function": tool} for tool in tools
    ]
    return whole or None


def _message(line: int, turn: Any) -> dict[str, Any]:
    turn = folded(turn) if isinstance(turn, dict) else {}
    role = turn.get("role", turn.get("from"))
    if not isinstance(role, str):
        raise BadLine(line, "a message has no role")
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        content = "\n".join(_text(line, "a message's part", part.get("text")) for part in content)
    role = role.strip().casefold()
    calls = {name: turn[name] for name in ("tool_calls", "tool_call_id") if turn.get(name)}
    content = _text(line, "a message's content", "" if calls and content is None else content)
    return {"role": _ROLES.get(role, role), "content": content, **calls}


def _up_to_last_question(line: int, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    while messages and messages[-1]["role"] not in ("user", "tool"):
        messages.pop()
    if not messages:
        raise BadLine(line, "no message is from the user")
    return messages


def _text(line: int, name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise BadLine(line, f"{name} must be text, got {type(value).__name__}")
    return value.strip()
