"""Follows a launch script to its `vllm serve`, with nothing in it executed."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from ascend_spec.tools import ToolError
from ascend_spec.tools.files import read_text
from ascend_spec.tools.launch.gaps import GAP, gap, is_a_placeholder, placeholder, spelled_out
from ascend_spec.tools.launch.serve_words import find_serve
from ascend_spec.tools.launch.shell_words import Value, Words, text_of

_PLACEHOLDER = re.compile(r"(?<![<\w])<(\w[\w.-]*)>")  # Tutorials write <MODEL_PATH>.
_MOST_NESTED_FILES = 4


class Script:
    def __init__(self, environment: Mapping[str, str], arguments: Sequence[str] = ()) -> None:
        self._variables: dict[str, Value] = {**environment, "@": list(arguments)}
        self._variables |= {str(place): word for place, word in enumerate(arguments, start=1)}
        self._words, self._inherited = Words(self._variables), environment
        self._exported, self._folders = set(environment), list[Path]()
        self._is_sure = True  # That the statement would run.
        # Each command's words, after the variables that it changes; None for one that it unsets.
        self.serves: list[tuple[dict[str, str | None], list[str]]] = []
        self.notes: list[str] = []

    def read(self, text: str, name: str, folder: Path) -> None:
        # People leave blanks after a line's backslash, and a backslash after the last line.
        text = re.sub(r"\\[ \t\r]*(\n|$)", "\\\\\n", text.replace("\r\n", "\n"))
        text = _PLACEHOLDER.sub(lambda found: placeholder(found[1]), text)
        source = text.rstrip().removesuffix("\\").encode(errors="replace") + b"\n"
        root = Parser(Language(tree_sitter_bash.language())).parse(source).root_node
        if root.has_error and not self._folders:
            line = _first_error(root).start_point[0] + 1
            raise ToolError(f"{name}, line {line}: not valid shell syntax. Is a quote left open?")
        self._name = name
        self._folders.append(folder)
        self._run(root)
        self._folders.pop()

    def _run(self, node: Node) -> None:
        children = [child for child in node.named_children if child.type != "comment"]
        match node.type:
            case "variable_assignment":
                self._assign(node)
            case "declaration_command":
                for child in children:
                    self._run(child)
                    if text_of(node).startswith("export"):
                        self._exported.add(text_of(child.child_by_field_name("name") or child))
            case "unset_command":
                for child in children if self._is_sure else ():
                    self._variables.pop(text_of(child), None)
            case "command":
                self._command(children, node.start_point[0] + 1)
            case "redirected_statement" if children[0].type == "command":
                # The parser gives a redirection the words that follow its file.
                later = [
                    w for r in children[1:] for w in r.children_by_field_name("destination")[1:]
                ]
                self._command([*children[0].named_children, *later], node.start_point[0] + 1)
            case "if_statement" | "elif_clause":
                self._choose(children)
            case "case_statement":
                self._match(self._words.text(children[0]), children[1:])
            case (
                "for_statement"
            ):  # Its turns start ranks that are alike, so the first stands for all.
                values = [
                    w for v in node.children_by_field_name("value") for w in self._words.of(v)
                ]
                name = text_of(children[0])
                self._variables[name] = values[0] if values else gap(f"${name}")
                self._run(children[-1])
            case "list":
                holds = self._holds(children[0])
                wanted = any(child.type == "&&" for child in node.children)
                if children[0].type == "command" and wanted:
                    holds = True  # A script expects its commands to succeed.
                if holds in (None, wanted):
                    self._run_all(children[1:], holds is not None)
            case _:
                for child in children:
                    self._run(child)

    def _run_all(self, statements: Sequence[Node], is_sure: bool) -> None:
        before, self._is_sure = self._is_sure, self._is_sure and is_sure
        for statement in statements:
            self._run(statement)
        self._is_sure = before

    def _holds(self, condition: Node) -> bool | None:
        if text_of(condition).startswith(("[", "((")) and condition.type != "list":
            number = self._words.number(condition)
            return None if number is None else bool(number)
        self._run(condition)
        return None

    def _choose(self, parts: list[Node]) -> bool | None:
        """Runs the branch of an `if` that is taken, or all that may be. Returns its condition."""
        condition, *rest = parts
        others = [part for part in rest if part.type in ("elif_clause", "else_clause")]
        if (holds := self._holds(condition)) is not False:
            self._run_all([part for part in rest if part not in others], holds is True)
        before, self._is_sure = self._is_sure, self._is_sure and holds is False
        for other in others if not holds else ():
            if other.type == "else_clause":
                self._run(other)
            elif (taken := self._choose(other.named_children)) is True:
                break
            elif taken is None:
                self._is_sure = False
        self._is_sure = before
        return holds

    def _match(self, subject: str, items: list[Node]) -> None:
        for item in items:
            patterns = item.children_by_field_name("value")
            body = [child for child in item.named_children if child not in patterns]
            if GAP.search(subject):
                self._run_all(body, is_sure=False)
            elif any(fnmatch.fnmatchcase(subject, self._words.text(p)) for p in patterns):
                self._run_all(body, is_sure=True)
                return

    def _assign(self, node: Node) -> None:
        name, given = text_of(node.child_by_field_name("name")), node.child_by_field_name("value")
        value: Value = self._words.text(given) if given else ""
        if given and given.type == "array":
            items = (item for item in given.named_children if item.type != "comment")
            value = [word for item in items for word in self._words.of(item)]
        before = self._variables.get(name, "")
        if any(child.type == "+=" for child in node.children):
            is_text = isinstance(before, str) and isinstance(value, str)
            value = f"{before}{value}" if is_text else [*_listed(before), *_listed(value)]
        if not self._is_sure and isinstance(value, list):  # Further flags, for some ranks.
            value = _listed(before)
            self.notes.append(
                f"The flags in ${name} depend on what is not known, and are left out."
            )
        elif not self._is_sure and value != before:
            value = gap(f"${name}")
        # A placeholder is a blank to fill in, which the environment may do.
        elif isinstance(value, str) and is_a_placeholder(value) and name in self._inherited:
            value = self._inherited[name]
        self._variables[name] = value

    def _command(self, parts: list[Node], line: int) -> None:
        own = {
            text_of(part.child_by_field_name("name")): self._words.text(value)
            for part in parts
            if part.type == "variable_assignment" and (value := part.child_by_field_name("value"))
        }
        given = (part for part in parts if not part.type.endswith(("assignment", "redirect")))
        words = [word for part in given for word in self._words.of(part)] or [""]
        if words[0].startswith("--") and self.serves:
            raise ToolError(
                f"{self._name}, line {line}: {words[0]} is not part of the command. The line "
                "before it must end with a backslash, and no comment may stand between them."
            )
        if words[0] in ("source", ".") and words[1:]:
            self._source(words[1])
        elif find_serve(words) is not None and words[0] not in ("echo", "printf"):
            exported = {name: self._variables.get(name) for name in self._exported}
            changed = {
                name: value
                for name, value in exported.items()
                if value != self._inherited.get(name) and not isinstance(value, list)
            }
            self.serves.append((changed | own, words))

    def _source(self, name: str) -> None:
        # A script names its neighbours by its own folder, as in "$(dirname "$0")/env.sh".
        path = Path(
            re.sub("^\ue000[^\ue001]*dirname[^\ue001]*\ue001", str(self._folders[-1]), name)
        )
        if path.is_file() and len(self._folders) < _MOST_NESTED_FILES:
            own_name = self._name
            self.read(read_text(path)[0], str(path), path.parent)
            self._name = own_name
        else:
            self.notes.append(f"There is no file {spelled_out(name)} to source.")


def _listed(value: Value) -> list[str]:
    if isinstance(value, list):
        return value
    return [value] if value else []


def _first_error(node: Node) -> Node:
    """Returns the first part that is wrong, or the last that the parser could make nothing of."""
    faulty = next((child for child in node.children if child.has_error), None)
    return _first_error(faulty) if faulty else (node.children or [node])[-1]
