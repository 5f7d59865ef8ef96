"""Gives the import linter a contract of layers that also counts a module named in a string."""

import ast
import fnmatch
from pathlib import Path

from grimp import ImportGraph
from importlinter import ContractCheck
from importlinter.contracts.layers import LayersContract


class Layers(LayersContract):
    def check(self, graph: ImportGraph, verbose: bool) -> ContractCheck:
        modules = [name for name in graph.modules if name.startswith("ascend_spec.")]
        for importer in modules:
            for node in ast.walk(ast.parse(_source_of(importer))):
                for imported in fnmatch.filter(modules, _pattern_in(node)):
                    place = {"line_number": node.lineno, "line_contents": ast.unparse(node)}
                    graph.add_import(importer=importer, imported=imported, **place)
        return super().check(graph, verbose)


def _source_of(module: str) -> str:
    path = Path(*module.split("."))
    return (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()


def _pattern_in(node: ast.AST) -> str:
    """Returns the name of ours that a string holds, with * for each field of an f-string."""
    parts = node.values if isinstance(node, ast.JoinedStr) else [node]
    text = "".join(str(part.value) if isinstance(part, ast.Constant) else "*" for part in parts)
    return text.partition(":")[0] if text.startswith("ascend_spec.") else ""
