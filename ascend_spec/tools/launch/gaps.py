"""Marks, within a script's word, a part that is not known, such as an unset variable."""

import re

# The marks are characters that Unicode leaves unassigned, and that a shell takes for letters.
GAP = re.compile("\ue000(.*?)\ue001", re.DOTALL)
_BLANK, _OPEN, _CLOSE = "\ue002", "\ue003", "\ue004"


def gap(name: str) -> str:
    """Returns the mark for an unknown part. It is never split into words."""
    return "\ue000" + re.sub(r"\s", _BLANK, GAP.sub(r"\1", name)) + "\ue001"


def placeholder(name: str) -> str:
    """Returns the mark for a blank that the reader was to fill in, as in <MODEL_PATH>."""
    return gap(f"{_OPEN}{name}{_CLOSE}")


def is_a_placeholder(text: str) -> bool:
    return _OPEN in text


def spelled_out(text: str) -> str:
    """Returns the text with each gap as the script had it."""
    return GAP.sub(r"\1", text).translate(str.maketrans(_BLANK + _OPEN + _CLOSE, " <>"))
