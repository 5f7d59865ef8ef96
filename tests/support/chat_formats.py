"""Draws replies with reasoning and tool calls in each family's format, and reads them as a client.

The parsers are those that the host's tutorials name, and DeepSeek-V3.1's.
"""
# ruff: noqa: RUF001

import json
import random
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from tests.checkpoints.scripted import reciting
from tests.support.engine import engine_args
from tests.support.server import as_flags, serve

WORDS = ["rain", "in", "the", "old", "town", "of", "lima", "today"]
NAMES = ["get_weather", "get_time"]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in NAMES]


@dataclass
class Format:
    reasoning_parser: str
    call: str  # Of `name`, `index`, and the `value` of the argument `city`.
    calls: str = "{}"
    answer: str = "{}"
    thinking: tuple = ("<think>", "</think>")


def dsml(space, section):
    def element(name, attributes, body):
        return f"<｜DSML｜{space}{name}{attributes}>{body}</｜DSML｜{space}{name}>\n"

    parameter = element("parameter", ' name="city" string="true"', "{value}")
    call = element("invoke", ' name="{name}"', "\n" + parameter)
    return call, "\n\n" + element(section, "", "\n{}").rstrip()


def channel(name, body, attributes=""):
    return f"<|open|>{name}{attributes}<|sep|>{body}<|close|>{name}<|sep|>"


ARGUMENTS = '{{"city": "{value}"}}'
KEY_AND_VALUE = "<arg_key>city</arg_key><arg_value>{value}</arg_value>"
M3 = "]<]minimax[>["
FORMATS = {
    "deepseek_v31": Format(
        "deepseek_r1",
        f"<｜tool▁call▁begin｜>{{name}}<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜>",
        "<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>",
    ),
    "deepseek_v4": Format("deepseek_v4", *dsml("", "tool_calls")),
    "deepseek_v41": Format("deepseek_v41", *dsml(" ", "calls")),
    "glm47": Format("glm45", f"<tool_call>{{name}}{KEY_AND_VALUE}</tool_call>"),
    "hy_v3": Format(
        "hy_v3",
        f"<tool_call>{{name}}<tool_sep>\n{KEY_AND_VALUE}\n</tool_call>\n",
        "<tool_calls>\n{}</tool_calls>",
    ),
    "kimi_k2": Format(
        "kimi_k2",
        "<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>"
        f"{ARGUMENTS}<|tool_call_end|>",
        "<|tool_calls_section_begin|>{}<|tool_calls_section_end|>",
    ),
    "kimi_k3": Format(
        "kimi_k3",
        channel(
            "call",
            channel("argument", "{value}", ' key="city" type="string"'),
            ' tool="{name}" index="{index}"',
        ),
        channel("tools", "{}"),
        channel("response", "{}"),
        ("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    ),
    "minimax_m2": Format(
        "minimax_m2",
        '<invoke name="{name}">\n<parameter name="city">{value}</parameter>\n</invoke>\n',
        "<minimax:tool_call>\n{}</minimax:tool_call>",
    ),
    "minimax_m3": Format(
        "minimax_m3",
        f'{M3}<invoke name="{{name}}">{M3}<city>{{value}}{M3}</city>{M3}</invoke>\n',
        f"{M3}<tool_call>\n{{}}{M3}</tool_call>",
        thinking=("<mm:think>", "</mm:think>"),
    ),
    "qwen3_xml": Format(
        "qwen3",
        "<tool_call>\n<function={name}>\n<parameter=city>\n{value}\n</parameter>\n</function>\n"
        "</tool_call>",
    ),
}
THINKING_ON = {"thinking": True, "reasoning_effort": "high", "thinking_mode": "enabled"}


@dataclass
class Message:
    reasoning: str
    content: str
    calls: list  # Each one's name, and its arguments.
    num_tokens: int = 0
    finish_reason: str = ""


def draw_reply(draw, form):
    """Returns a reply as the model writes it, and the calls that it holds."""

    def words(fewest):
        return " ".join(draw.choices(WORDS, k=draw.randint(fewest, 4)))

    calls = [(draw.choice(NAMES), words(1)) for _ in range(draw.choice([0, 1, 2, 2]))]
    text = words(1) + form.thinking[1] + form.answer.format(words(0 if calls else 1))
    written = [form.call.format(name=n, index=i, value=v) for i, (n, v) in enumerate(calls)]
    text += form.calls.format("".join(written)) if calls else ""
    return text, [(name, {"city": value}) for name, value in calls]


def ask(server, prompt, stream, **fields):
    """Returns a `Message` for each choice."""
    response = server.client.chat.completions.create(
        model=server.model,
        messages=[{"role": "user", "content": prompt}],
        tools=TOOLS,
        stream=stream,
        extra_body={"chat_template_kwargs": THINKING_ON, "return_token_ids": True},
        **{"temperature": 0} | fields,
    )
    messages, calls = {}, {}
    for choice in [c for chunk in response for c in chunk.choices] if stream else response.choices:
        message = messages.setdefault(choice.index, Message("", "", []))
        part = choice.delta if stream else choice.message
        message.reasoning += getattr(part, "reasoning", None) or ""
        message.content += part.content or ""
        message.num_tokens += len(getattr(choice, "token_ids", None) or ())
        message.finish_reason = choice.finish_reason
        for place, call in enumerate(part.tool_calls or ()):
            entry = calls.setdefault((choice.index, call.index if stream else place), ["", ""])
            entry[0] += call.function.name or ""
            entry[1] += call.function.arguments or ""
    for (index, _), (name, arguments) in calls.items():
        with suppress(ValueError):
            arguments = json.loads(arguments)
        messages[index].calls.append((name, arguments))
    for message in messages.values():  # The host trims some whole replies, and no stream.
        message.content = message.content.strip()
    return [messages[index] for index in sorted(messages)]


@contextmanager
def reciting_server(folder, parser, seed, count, drafts=3, **settings):
    """Yields the server, and each prompt with the calls of its reply."""
    form, draw = FORMATS[parser], random.Random(seed)
    replies, calls = zip(*(draw_reply(draw, form) for _ in range(count)), strict=True)
    marks = form.calls + form.call.format(name="", index=0, value="") + form.thinking[1]
    model = reciting(folder, [*replies, marks], form.thinking[0], seed)
    args = engine_args(**model.engine_args(drafts), enable_auto_tool_choice=True)
    args |= {"tool_call_parser": parser, "reasoning_parser": form.reasoning_parser}
    if not drafts:
        del args["speculative_config"]
    with serve(args.pop("model"), *as_flags(args), log_file=folder / "log", **settings) as server:
        yield server, list(zip(model.prompts, calls, strict=False))


def compare_streams(server, cases):
    """Returns the replies that differ when streamed."""
    differing = []
    for prompt, calls in cases:
        (whole,) = ask(server, prompt, stream=False)
        assert (whole.calls, bool(whole.reasoning)) == (calls, True), whole
        if (streamed := ask(server, prompt, stream=True)) != [whole]:
            differing.append((whole, streamed))
    return differing
