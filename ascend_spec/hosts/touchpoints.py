"""Finds in the adapters' source what they read and write of the host, so that no list can go stale.

It follows attribute chains from `self`, from a name annotated with a class of the host, and from a
local alias of either. Anything else is invisible to it, so annotate what the host hands over.
"""

import ast
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Literal

# `=` is for the plugin's attributes alone; those of the host go through `write`.
Kind = Literal["read", "assigned", "written"]
LEFT_OUT = "__left_out__"  # Marks a class whose source does not apply to the installed host.


@dataclass(frozen=True)
class Touch:
    """`root.a.b` has the path (a, b). The root is a class of ours, for `self`, or of the host."""

    root: type
    path: tuple[str, ...] = ()
    kind: Kind = "read"

    def then(self, name: str, kind: Kind) -> "Touch":
        return Touch(self.root, (*self.path, name), kind)


def is_hosts(value: object) -> bool:
    return isinstance(value, type) and value.__module__.startswith("vllm")


@cache
def touches_in(module: ModuleType) -> frozenset[Touch]:
    touches: set[Touch] = set()
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.ClassDef):
            cls = getattr(module, node.name)
            for method in () if LEFT_OUT in vars(cls) else node.body:
                touches.update(_scan(method, module, {"self": Touch(cls)}))
        else:
            touches.update(_scan(node, module, {}))
    return frozenset(touches)


def _scan(function: ast.AST, module: ModuleType, names: dict[str, Touch]) -> Iterator[Touch]:
    def follow(node: ast.AST) -> Touch | None:
        if isinstance(node, ast.Attribute) and (owner := follow(node.value)):
            return owner.then(node.attr, "assigned" if isinstance(node.ctx, ast.Store) else "read")
        return names.get(node.id) if isinstance(node, ast.Name) else None

    def alias(target: ast.AST, value: ast.AST) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for pair in zip(target.elts, value.elts, strict=True):
                alias(*pair)
        elif isinstance(target, ast.Name) and (touch := follow(value)):
            names[target.id] = touch

    def annotate(name: str, annotation: ast.AST | None) -> None:
        if isinstance(annotation, ast.BinOp):  # X | None
            annotation = annotation.left
        if isinstance(annotation, ast.Name) and is_hosts(getattr(module, annotation.id, None)):
            names[name] = Touch(getattr(module, annotation.id))

    nodes = sorted(ast.walk(function), key=lambda node: getattr(node, "lineno", 0))
    for node in nodes:
        match node:
            case ast.arg(name, annotation) | ast.AnnAssign(ast.Name(name), annotation):
                annotate(name, annotation)
            case ast.Assign([target], value):
                alias(target, value)
            case ast.Attribute() if touch := follow(node):
                yield touch
            case ast.Call(ast.Name("write"), [target], keywords) if owner := follow(target):
                yield from (
                    owner.then(keyword.arg, "written") for keyword in keywords if keyword.arg
                )
