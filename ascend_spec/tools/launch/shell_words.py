"""Works out the words of a shell script from its syntax tree. Nothing is executed.

What only running the script could tell stays in a word as a gap, which has a name.
"""

import operator
import re
from collections.abc import Callable, Iterator, Mapping

from tree_sitter import Node

from ascend_spec.tools.launch.gaps import GAP, gap

Value = str | list[str]

_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "%": operator.mod,
    **dict.fromkeys(("==", "=", "-eq"), operator.eq),
    **dict.fromkeys(("!=", "-ne"), operator.ne),
    **dict.fromkeys((">", "-gt"), operator.gt),
    **dict.fromkeys((">=", "-ge"), operator.ge),
    **dict.fromkeys(("<", "-lt"), operator.lt),
    **dict.fromkeys(("<=", "-le"), operator.le),
}
_EXPANSIONS = ("simple_expansion", "expansion", "command_substitution")


def text_of(node: Node | None) -> str:
    return ((node and node.text) or b"").decode()


class Words:
    def __init__(self, variables: Mapping[str, Value]) -> None:
        self._variables = variables

    def of(self, node: Node) -> list[str]:
        """Returns the words that one argument becomes."""
        inner = node.named_children[0] if node.type == "string" and node.named_children else node
        if re.fullmatch(r'"?\$(@|\{@\}|\{\w+\[@\]\})"?', text_of(node)):
            items = self._variables.get(_name_in(inner), [])
            return [items] if isinstance(items, str) else list(items)
        return self.text(node).split() if node.type in _EXPANSIONS else [self.text(node)]

    def text(self, node: Node) -> str:
        """Returns one value, as in an assignment."""
        source = text_of(node)
        match node.type:
            case "raw_string":
                return source[1:-1]
            case "ansi_c_string":
                return source[2:-1].encode("latin-1", "backslashreplace").decode("unicode_escape")
            case "string":
                return "".join(self._quoted(node, 1, -1))
            case "heredoc_body":
                return "".join(self._quoted(node, 0, None))
            case "concatenation" | "command_name":
                return "".join(map(self.text, node.children))
            case "simple_expansion" | "expansion":
                return self._expanded(node)
            case "arithmetic_expansion":
                number = self.number(node.named_children[0])
                return gap(source) if number is None else str(number)
            case "command_substitution":
                return self._printed(node.named_children[-1]).rstrip("\n")
        return re.sub(r"\\(.)", r"\1", source.replace("\\\n", ""))

    def number(self, node: Node) -> int | None:
        """Returns the value of arithmetic or of a test, or None if it cannot be known."""
        operands, sign = node.named_children, text_of(node.child_by_field_name("operator"))
        operands = [operand for operand in operands if operand.type != "test_operator"]
        if node.type in ("parenthesized_expression", "test_command", "compound_statement"):
            return self.number(operands[0]) if len(operands) == 1 else None
        if node.type == "unary_expression":
            text = self.text(operands[0])
            return None if GAP.search(text) else {"-n": bool(text), "-z": not text}.get(sign)
        if node.type != "binary_expression":
            is_name = node.type == "variable_name"
            text = str(self._variables.get(text_of(node))) if is_name else self.text(node)
            return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else None
        left, right = map(self.number, operands)
        if left is not None and right is not None:
            if sign in ("&&", "||"):
                return bool(left and right) if sign == "&&" else bool(left or right)
            is_defined = sign in _ARITHMETIC and (right or sign not in "/%")
            return _ARITHMETIC[sign](left, right) if is_defined else None
        texts = [self.text(operand) for operand in operands]
        is_known = sign in ("=", "==", "!=") and not GAP.search("".join(texts))
        return (texts[0] == texts[1]) == (sign != "!=") if is_known else None

    def _quoted(self, node: Node, start: int, end: int | None) -> Iterator[str]:
        """Yields the pieces of text in which only expansions and a few escapes count."""

        def literal(piece: bytes) -> str:
            return re.sub(r'\\(?:\n|(["$`\\]))', r"\1", piece.decode())

        source = node.text or b""
        for child in node.named_children:
            if child.type in (*_EXPANSIONS, "arithmetic_expansion"):
                # The parser counts the blanks before an expansion as part of it.
                blanks = len(text := child.text or b"") - len(text.lstrip())
                yield literal(source[start : child.start_byte - node.start_byte + blanks])
                yield self.text(child)
                start = child.end_byte - node.start_byte
        yield literal(source[start:end])

    def _expanded(self, node: Node) -> str:
        name, source = _name_in(node), text_of(node).strip()
        value = self._variables.get(name)
        if isinstance(value, list):
            index = self.number(node.named_children[0].named_children[-1]) if "[" in source else 0
            value = value[index] if index is not None and index < len(value) else gap(source)
        form = re.fullmatch(r"\$\{?[\w#@]+(?:\[.*\])?(?:(:?)([-=+?]).*)?\}?", source, re.DOTALL)
        if form is None:  # Such as a replacement within the value.
            return gap(source)
        is_set = bool(value) if form[1] else value is not None
        given = "".join(map(self.text, node.named_children[1:]))
        if form[2] == "+":
            return given if is_set else ""
        if form[2] in ("-", "=") and not is_set:
            return given
        return gap(f"${name}") if value is None else value

    def _printed(self, statement: Node) -> str:
        """Returns the output of `echo`, `printf` or `cat <<END`, with which scripts build JSON."""
        if statement.type == "redirected_statement":
            redirect = statement.named_children[-1]
            bodies = [child for child in redirect.children if child.type == "heredoc_body"]
            if bodies and text_of(statement.named_children[0]) == "cat":
                is_quoted = re.match(r"<<-?\s*['\"]", text_of(redirect))
                return text_of(bodies[0]) if is_quoted else self.text(bodies[0])
        elif statement.type == "command":
            name, *words = [word for part in statement.named_children for word in self.of(part)]
            if name == "echo":
                return " ".join(words)
            if name == "printf" and words:
                values = iter(words[1:])
                return re.sub("%[sd]", lambda _: next(values, ""), words[0]).replace(r"\n", "\n")
        return gap(f"$({text_of(statement).split()[0]} ...)")


def _name_in(expansion: Node) -> str:
    found = re.search(r"[\w#@]+", text_of(expansion))
    return found[0] if found else ""
