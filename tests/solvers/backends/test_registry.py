"""Tests of the backend registry: plugins from entry points, lazy solver imports and wrapped backends."""

import asyncio
import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from neuron_core.errors import UsageError
from solvers import ConstraintSet, Z3Backend
from solvers.backends import list_backend_names, load_backend
from synapse_workers import load_workflow
from synapse_workers.cli.solve import command

PLUGIN_SOURCE = """
from solvers import Backend, ProofTrace

class Doubler(Backend):
    name, language, endings = "doubler", "number", (".num",)

    async def search(self, constraints, timeout_seconds):
        proof = ProofTrace(status="sat", model={"double": 2 * int(constraints.source)})
        return proof.with_check("rechecked", True)
"""
WORKFLOW_TEMPLATE = """
routes = ["work -> complete"]
[roles.work]
solve = { backend = "%s" }
"""


@pytest.fixture
def plugin_directory(tmp_path, monkeypatch):
    """Install a distribution with a working backend, "doubler", and one that cannot be imported, "lost"."""
    (tmp_path / "doubling.py").write_text(PLUGIN_SOURCE)
    (dist_info := tmp_path / "doubling-1.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Name: doubling\nVersion: 1\n")
    (dist_info / "entry_points.txt").write_text(
        "[synapse.backends]\ndoubler = doubling:Doubler\nlost = nowhere:Lost"
    )
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_plugin_backend_is_selected_by_file_extension(plugin_directory):
    (plugin_directory / "a.num").write_text("21")
    result = CliRunner().invoke(command, ["--file", str(plugin_directory / "a.num"), "--json"])
    assert json.loads(result.output)["values"] == {"double": 42}


def test_workflow_can_name_plugin_backend(plugin_directory):
    (path := plugin_directory / "w.toml").write_text(WORKFLOW_TEMPLATE % "doubler")
    assert load_workflow(path).roles["work"].solve.backend == "doubler"
    path.write_text(WORKFLOW_TEMPLATE % "dubler")
    with pytest.raises(UsageError, match='Did you mean "doubler"'):
        load_workflow(path)


def test_plugin_import_error_is_reported(plugin_directory):
    assert "lost" in list_backend_names()
    with pytest.raises(UsageError, match="No module named 'nowhere'"):
        load_backend("lost")


def test_loading_backends_imports_no_solver_library():
    script = (
        "import sys, solvers.backends as b; list(b.iter_backends()); print({'z3', 'sympy'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_wrapped_backend_keeps_attributes_and_receives_every_job():
    backend, jobs = Z3Backend(), []

    async def record_and_solve(constraints, timeout_seconds=10):
        jobs.append(constraints)
        return await backend.solve(constraints, timeout_seconds)

    wrapped = backend.with_solve(record_and_solve)
    program = ConstraintSet(language="smtlib", source="(declare-const n Int) (assert (= n (* 2 4)))")
    assert asyncio.run(wrapped.solve(program)).values == {"n": 8}
    assert jobs == [program] and wrapped.guide == backend.guide
