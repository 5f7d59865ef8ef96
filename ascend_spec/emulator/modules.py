"""Makes up modules, and edits real ones at the moment they are imported."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NoReturn

Edit = Callable[[Any], None]


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def lacking(owner: str) -> Callable[[str], Any]:
    """Returns a module `__getattr__`: any name can be imported, and raises by name when called."""

    def find(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args: Any, **kwargs: Any) -> NoReturn:
            raise NotImplementedError(f"the NPU emulator has no {owner}.{name}")

        return missing

    return find


def add_module(name: str, **members: Any) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(
        __path__=[], __spec__=ModuleSpec(name, None), __getattr__=lacking(name), **members
    )
    sys.modules[name] = module
    parent, _, leaf = name.rpartition(".")
    if parent in sys.modules:
        setattr(sys.modules[parent], leaf, module)
    return module


class ImportEdits:
    """Holds edits that, once they are installed, run right after a module's own code."""

    def __init__(self) -> None:
        self._edits: list[tuple[str, Edit]] = []

    def after(self, name: str) -> Callable[[Edit], Edit]:
        def register(edit: Edit) -> Edit:
            self._edits.append((name, edit))
            return edit

        return register

    def install(self) -> None:
        if _finder not in sys.meta_path:
            sys.meta_path.insert(0, _finder)
        for name, edit in self._edits:
            _finder.edits[name].append(edit)
            if name in sys.modules:  # vllm-ascend 0.35 imports Triton before torch loads us.
                edit(sys.modules[name])


class _EditingFinder(MetaPathFinder):
    def __init__(self) -> None:
        self.edits: dict[str, list[Edit]] = defaultdict(list)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self.edits else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_edit(module: ModuleType) -> None:
            execute(module)
            for edit in self.edits[name]:
                edit(module)

        spec.loader.exec_module = execute_and_edit  # type: ignore[method-assign]
        return spec


_finder = _EditingFinder()
