"""Tests that every module imports with only the declared runtime dependencies installed."""

import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
IMPORT_ALL_SCRIPT = """
import importlib, pkgutil, sys

sys.modules.update(dict.fromkeys(sys.argv[1:]))
import flower.app, uvicorn

for package in ("neuron_core", "solvers", "synapse_workers", "lantern"):
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        # Skip the two extras, and the app, which needs a workflow to load.
        if not module.name.endswith((".anthropic", ".gemini", "synapse_workers.app")):
            importlib.import_module(module.name)
"""


def resolve_transitive_requirements(requirements, extras=()):
    for requirement in map(Requirement, requirements):
        marker = requirement.marker
        if not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield canonicalize_name(requirement.name)
            yield from resolve_transitive_requirements(
                metadata.requires(requirement.name) or (), requirement.extras
            )


def test_every_module_imports_with_the_declared_dependencies_alone():
    declared = {PROJECT["name"], *resolve_transitive_requirements(PROJECT["dependencies"])}
    providers = metadata.packages_distributions().items()
    undeclared_modules = [
        module for module, names in providers if declared.isdisjoint(map(canonicalize_name, names))
    ]
    assert "pytest" in undeclared_modules
    result = subprocess.run(
        [sys.executable, "-c", IMPORT_ALL_SCRIPT, *undeclared_modules], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
