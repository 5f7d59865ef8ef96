"""Finds in the adapters' source what they read and write of the host, so that no list can go stale.

It follows attribute chains from a mixin's `self`, a wrapper's `self.host`, a name annotated with a
class of the host, and aliases of these. It sees nothing else, so annotate the host's objects.
"""

import ast
import inspect
import re
from collections.abc import Iterator
from functools import cache
from types import ModuleType
from typing import NamedTuple

from ascend_spec.hosts import traits
from ascend_spec.hosts.patching import Wrapper, overrides_of


class Touch(NamedTuple):
    """Stands for `root.a.b`, with the path (a, b), where `root` is an instance of that class."""

    root: type
    path: tuple[str, ...] = ()

    def then(self, name: str) -> "Touch":
        return Touch(self.root, (*self.path, name))


def is_hosts(value: object) -> bool:
    return isinstance(value, type) and any(c.__module__.startswith("vllm") for c in value.__mro__)


@cache
def source_of(module: ModuleType) -> ast.Module:
    return ast.parse(inspect.getsource(module))


def classes_in(module: ModuleType) -> dict[type, ast.ClassDef]:
    """Returns the module's classes, less those whose `RELEASES` leave out the installed host."""
    nodes = [node for node in source_of(module).body if isinstance(node, ast.ClassDef)]
    classes = {getattr(module, node.name): node for node in nodes}
    return {c: n for c, n in classes.items() if not hasattr(c, "RELEASES") or c.RELEASES.holds()}


def own_names(mixin: type, source: ast.ClassDef) -> set[str]:
    """Returns the members and attributes that a mixin adds to the host's object."""
    stored = {
        node.attr
        for node in ast.walk(source)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    return {*stored, *dir(mixin)} - {*overrides_of(mixin), *dir(type("Empty", (), {}))}


def touches_in(module: ModuleType) -> Iterator[Touch]:
    for node in source_of(module).body:
        if isinstance(node, ast.FunctionDef):
            yield from _scan(node, module, {})
    for cls, source in classes_in(module).items():
        names: dict[str, Touch | None] = {}
        if issubclass(cls, Wrapper):
            names["self.host"] = Touch(cls.HOST) if hasattr(cls, "HOST") else None
        elif host := getattr(cls, "HOST", None):
            names = {"self": Touch(host)} | {f"self.{own}": None for own in own_names(cls, source)}
        elif is_hosts(cls):
            names["self"] = Touch(cls)
        for method in source.body:
            seen = dict(names)
            yield from _scan(method, module, seen)
            names |= {name: touch for name, touch in seen.items() if name.startswith("self.")}


def _scan(function: ast.AST, module: ModuleType, names: dict[str, Touch | None]) -> Iterator[Touch]:
    def follow(node: ast.AST) -> Touch | None:
        if not isinstance(node, ast.Attribute):
            return names.get(node.id) if isinstance(node, ast.Name) else None
        if isinstance(node.value, ast.Name) and (name := f"{node.value.id}.{node.attr}") in names:
            return names[name]
        return owner.then(node.attr) if (owner := follow(node.value)) else None

    def alias(target: ast.AST, value: ast.AST) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for pair in zip(target.elts, value.elts, strict=True):
                alias(*pair)
        elif touch := follow(value):
            names[ast.unparse(target)] = touch

    def annotate(name: str, annotation: ast.AST | None) -> None:
        if isinstance(annotation, ast.BinOp):  # X | None
            annotation = annotation.left
        if isinstance(annotation, ast.Name) and is_hosts(getattr(module, annotation.id, None)):
            names[name] = Touch(getattr(module, annotation.id))

    for node in _walk(function):
        match node:
            case ast.arg(name, annotation) | ast.AnnAssign(ast.Name(name), annotation):
                annotate(name, annotation)
            case ast.Assign([target], value):
                alias(target, value)
            case ast.Attribute(ctx=ast.Load()) if (touch := follow(node)) and touch.path:
                yield touch
            case ast.Call(ast.Name("set_existing_attrs"), [target], keywords) if owner := follow(
                target
            ):
                yield from (owner.then(keyword.arg) for keyword in keywords if keyword.arg)


def _walk(node: ast.AST) -> Iterator[ast.AST]:
    """Yields the nodes in source order, less those behind `if traits.X.holds()` where it fails."""
    yield node
    skipped: list[ast.AST] = []
    if isinstance(node, ast.If):
        needed = re.findall(r"(?<!not )traits\.(\w+)\.holds", ast.unparse(node.test))
        if not all(getattr(traits, name).holds() for name in needed):
            skipped = [node.test, *node.body]
    for child in ast.iter_child_nodes(node):
        if child not in skipped:
            yield from _walk(child)
