"""Fixtures that write a user's project, a workflow file and its modules, into a temporary directory."""

import sys
import textwrap

import pytest


@pytest.fixture
def write_project(tmp_path, monkeypatch):
    """Return `write_files(workflow, name="flow", **modules)`, and unload the written modules afterwards.

    It writes `NAME.toml` and one Python module for each keyword, and returns the workflow file's path.
    """
    monkeypatch.syspath_prepend(tmp_path)

    def write_files(workflow, name="flow", **modules):
        for module, code in modules.items():
            (tmp_path / f"{module}.py").write_text(textwrap.dedent(code))
            monkeypatch.delitem(sys.modules, module, raising=False)
        (path := tmp_path / f"{name}.toml").write_text(textwrap.dedent(workflow))
        return path

    yield write_files
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)
