"""Makes the back end known to torch.distributed whenever that is imported, without importing it."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MODULE = "torch.distributed.distributed_c10d"


def _create(*arguments: Any) -> Any:
    from .torch_backend import ProcessGroup

    return ProcessGroup(*arguments)


def _register_in(module: ModuleType) -> None:
    module.Backend.register_backend("gpurdma", _create, devices=["cpu", "cuda"])


def register() -> None:
    _register_in(importlib.import_module(_MODULE))


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _MODULE:
                _register_in(module)

        loader.exec_module = execute_and_register
        return spec


def install() -> None:
    if _MODULE in sys.modules:
        register()
    else:
        sys.meta_path.insert(0, _Finder())
