"""Defers work until another module has been imported."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _PostImportFinder:
    def __init__(self, module_name: str, callback: Callable[[], object]) -> None:
        self.module_name, self.callback, self.searching = module_name, callback, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.module_name or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        assert spec is not None and spec.loader is not None
        exec_module = spec.loader.exec_module

        def exec_module_and_call_back(module: ModuleType) -> None:
            exec_module(module)
            self.callback()

        spec.loader.exec_module = exec_module_and_call_back  # type: ignore[method-assign]
        return spec


def call_after_import(module_name: str, callback: Callable[[], object]) -> None:
    """Call `callback` as soon as the module has been imported, which may be now."""
    if module_name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _PostImportFinder(module_name, callback))
