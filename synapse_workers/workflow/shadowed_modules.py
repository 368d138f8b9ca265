"""Imports a user's module whose name is taken by a library or by another workflow's module.

Such a module is imported inside a synthetic package, `THIS_MODULE.DIGEST`, where DIGEST identifies its
directory. The name must also resolve in a new interpreter, because a `multiprocessing` child imports a
pickled function's module by name. Importing this module installs the finder, which looks for the directory
in `sys.path`, and a child inherits `sys.path`.
"""

import hashlib
import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

# Makes this module a package, whose submodules only `_DirectoryPackageFinder` provides.
__path__: list[str] = []


def import_shadowed_module(name: str, directory: Path) -> ModuleType:
    """Import and return the module `name` from `directory`, which must be in `sys.path`."""
    return importlib.import_module(f"{_get_package_name(str(directory))}.{name}")


def _get_package_name(directory: str) -> str:
    return f"{__name__}._{hashlib.sha256(os.fsencode(directory)).hexdigest()[:8]}"


class _DirectoryPackageFinder:
    @staticmethod
    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        if name.rpartition(".")[0] != __name__:
            return None
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [entry for entry in sys.path if _get_package_name(entry) == name]
        return spec


sys.meta_path.append(_DirectoryPackageFinder())
