"""Holds the operators' tools, which a server never imports."""


class ToolError(Exception):
    """Signals that a tool cannot run, in one line that names the cause and the way out."""


def one_line(error: BaseException) -> str:
    text = str(error)
    # vLLM's configs are pydantic classes, whose errors span lines and quote all their input.
    if hasattr(error, "errors"):
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        text = f"{place}{': ' if place else ''}{first['msg'].removeprefix('Value error, ')}"
    return " ".join(text.removeprefix("ascend_spec: ").split()) or type(error).__name__
