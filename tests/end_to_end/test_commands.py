"""Tests the `synapse` commands as real processes, mostly in embedded mode."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.fleet import (
    BIN_DIRECTORY,
    find_free_port,
    find_processes_with_env,
    parse_json_lines,
    wait_until,
)
from tests.support.programs import requires_program

ROLES_SOURCE = """
import os, time

def print_and_double(payload):
    print("not JSON")
    return {"double": payload["n"] * 2, "text": "\\x1b[31m\\x9b"}

def wait_at_barrier(payload):
    open(f"here{payload['n']}", "w").close()
    while not all(os.path.exists(f"here{n}") for n in (1, 2)):
        time.sleep(0.02)
    return payload
"""
WORKFLOW_TOML = (
    'input = { n = "integer" }\nroutes = ["a -> complete"]\nroles.a.call = "roles:print_and_double"\n'
)
BARRIER_WORKFLOW_TOML = WORKFLOW_TOML.replace("print_and_double", "wait_at_barrier")
REPOSITORY_ROOT = Path(__file__).parents[2]


def find_leftover_processes(fleet):
    return find_processes_with_env("SYNAPSE_HOME", fleet.env["SYNAPSE_HOME"])


@requires_program("redis-server")
def test_run_prints_only_json_leaves_no_process_and_is_stored(embedded):
    embedded.env["SYNAPSE_HOME"] += " with spaces/" + "long" * 30
    embedded.create_workflow(WORKFLOW_TOML, ROLES_SOURCE)
    (run,) = parse_json_lines(
        embedded.run_command("run", "flow.toml", "--input", '{"n": 2}', "--json").stdout
    )
    assert find_leftover_processes(embedded) == []
    assert (run["status"], run["output"]["double"]) == ("completed", 4)
    assert parse_json_lines(embedded.run_command("runs", "list", "--json").stdout) == [run]
    run_details = embedded.run_command("runs", "show", run["run_id"]).stdout
    assert '"double": 4' in run_details and not {"\x1b", "\x9b"} & set(run_details)


def test_run_without_redis_server_warns_that_it_is_not_durable(embedded):
    embedded.create_workflow(WORKFLOW_TOML, ROLES_SOURCE)
    record = '{"n": 1, "padding": "%s"}' % ("x" * 4_000_000)
    result = embedded.run_command(
        "run", "flow.toml", "--inputs", "-", "--json", input=record, PATH=str(BIN_DIRECTORY)
    )
    assert parse_json_lines(result.stdout)[0]["status"] == "completed" and "not durable" in result.stderr
    assert find_leftover_processes(embedded) == []


def test_projects_with_same_workflow_name_run_their_own_code(embedded):
    for name in "ab":
        embedded.write_file(f"{name}/flow.toml", WORKFLOW_TOML)
        embedded.write_file(f"{name}/roles.py", f"def print_and_double(payload): return {{'by': '{name}'}}")
    embedded.start_worker("a/flow.toml")
    result = embedded.run_command("run", "b/flow.toml", "--inputs", "-", "--json", input='{"n": 1}\n' * 12)
    assert [run["output"]["by"] for run in parse_json_lines(result.stdout)] == ["b"] * 12
    assert "Rename one" in embedded.run_command("worker", "a/flow.toml", "b/flow.toml").stderr


@requires_program("redis-server")
def test_interrupted_batch_requeues_each_step_once(embedded):
    embedded.create_workflow(BARRIER_WORKFLOW_TOML, ROLES_SOURCE)
    records = embedded.write_file("in.jsonl", '{"n": 1}\n' * 30)
    command = embedded.start_command("run", "flow.toml", "--inputs", records)
    wait_until((embedded.directory / "here1").exists)
    os.killpg(command.pid, signal.SIGINT)
    command.wait(30)
    runs = parse_json_lines(embedded.run_command("runs", "list", "--json").stdout)
    assert {(step["status"], step["attempts"]) for run in runs for step in run["steps"]} == {("queued", 1)}


def test_records_run_concurrently_and_invalid_ones_are_skipped(embedded):
    embedded.create_workflow(BARRIER_WORKFLOW_TOML, ROLES_SOURCE)
    embedded.write_file("in.jsonl", '{"n": 1}\n{"n": "one"}\n{oops\n{"n": 2}\n')
    result = embedded.run_command("run", "flow.toml", "--inputs", "in.jsonl", "--json")
    assert [run["output"] for run in parse_json_lines(result.stdout)] == [{"n": 1}, {"n": 2}]
    assert result.returncode == 2
    assert all(expected_text in result.stderr for expected_text in ("line 2", "line 3", "2 completed, 2 bad"))


@requires_program("redis-server")
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_interrupted_command_leaves_no_process_and_its_run_resumes_later(embedded, signal_number):
    embedded.create_workflow(BARRIER_WORKFLOW_TOML, ROLES_SOURCE)
    command = embedded.start_command("run", "flow.toml", "--input", '{"n": 1}')
    wait_until((embedded.directory / "here1").exists)
    os.killpg(command.pid, signal_number)
    command.wait(30)
    wait_until(lambda: not find_leftover_processes(embedded), 30 if signal_number == signal.SIGKILL else 0)
    assert "Traceback" not in command.log.read_text()
    (embedded.directory / "here1").unlink()
    assert embedded.run_command("run", "flow.toml", "--input", '{"n": 2}').returncode == 0


def test_commands_share_embedded_redis_for_approval(embedded):
    embedded.create_workflow(WORKFLOW_TOML + "roles.a.approval = true", ROLES_SOURCE)
    command = embedded.start_command("run", "flow.toml", "--input", '{"n": 1}', "--json")
    wait_until(lambda: "synapse runs approve" in command.log.read_text())
    (run,) = parse_json_lines(embedded.run_command("runs", "list", "--status", "waiting", "--json").stdout)
    assert embedded.run_command("runs", "approve", run["run_id"]).returncode == 0
    assert command.wait(60) == 0


def test_workflows_import_their_own_module_of_same_name(fleet):
    workflow_paths = []
    for name in ("one", "two"):
        fleet.write_file(f"{name}/json.py", f"def get_name(): return {{'who': '{name}'}}")
        workflow_paths.append(
            fleet.write_file(
                f"{name}/{name}.toml", 'routes = ["a -> complete"]\nroles.a.call = "json:get_name"'
            )
        )
    fleet.start_worker(*workflow_paths)
    assert [fleet.run_workflow(workflow_path).output["who"] for workflow_path in workflow_paths] == [
        "one",
        "two",
    ]


@pytest.mark.parametrize(
    ("arguments", "env", "expected_text"),
    [
        ("run flow.toml --input {", {}, "--input is not JSON"),
        ('run flow.toml --input {"n":NaN}', {}, "NaN"),
        ('run flow.toml --input {"n":1} --no-wait', {}, "needs a live worker"),
        ("run flow.toml --inputs absent.csv", {}, "absent.csv"),
        (
            'run typo.toml --input {"n":1}',
            {},
            'typo.toml:3: roles has no "print_and_doubel". Did you mean "roles:print_and_double"?',
        ),
        ("worker absent.toml", {}, "absent.toml"),
        ("beat flow.toml", {}, "No workflow has a schedule"),
        ("runs show nonsense", {}, "no run 'nonsense'"),
        ("status", {"SYNAPSE_LEASE_SECONDS": "soon"}, "SYNAPSE_LEASE_SECONDS"),
        ("status", {"SYNAPSE_MODEL": "gpt"}, "SYNAPSE_MODEL"),
        ("status", {"SYNAPSE_REDIS_URL": "http://:hunter2@localhost"}, "SYNAPSE_REDIS_URL"),
        ("worker flow.toml", {"SYNAPSE_REDIS_URL": "redis://:hunter2@127.0.0.1:{port}"}, "Cannot use Redis"),
    ],
)
def test_usage_error_prints_one_message_and_exits_with_2(embedded, arguments, env, expected_text):
    embedded.create_workflow(WORKFLOW_TOML, ROLES_SOURCE)
    embedded.create_workflow(WORKFLOW_TOML.replace("print_and_double", "print_and_doubel"), name="typo")
    result = embedded.run_command(
        *arguments.split(),
        **{variable: value.format(port=find_free_port()) for variable, value in env.items()},
    )
    assert (result.returncode, result.stdout) == (2, "")
    assert (
        expected_text in result.stderr and "Traceback" not in result.stderr and "hunter2" not in result.stderr
    )


def test_doctor_suggests_fix_for_each_problem(embedded):
    result = embedded.run_command("doctor", PATH=str(BIN_DIRECTORY))
    assert result.returncode == 0 and "install redis" in result.stdout and "SYNAPSE_MODEL" in result.stdout
    failed_result = embedded.run_command(
        "doctor", "--json", SYNAPSE_REDIS_URL=f"redis://127.0.0.1:{find_free_port()}"
    )
    assert (failed_result.returncode, parse_json_lines(failed_result.stdout)[0]["ok"]) == (1, False)


def test_wheel_contains_every_file_and_runs_lantern_outside_checkout(embedded):
    directory = embedded.directory
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", directory]
    subprocess.run(build, cwd=REPOSITORY_ROOT, check=True, capture_output=True)
    shutil.unpack_archive(next(directory.glob("*.whl")), directory / "site", "zip")
    for package in ("neuron_core", "solvers", "synapse_workers", "lantern"):
        files = (path for path in (REPOSITORY_ROOT / package).rglob("*.*") if "__pycache__" not in path.parts)
        assert [
            path for path in files if not (directory / "site" / path.relative_to(REPOSITORY_ROOT)).exists()
        ] == []
    flags = ("--once", "--mute", "--json", "--threshold", "memory=0")
    result = embedded.run_command(*flags, program="lantern", PYTHONPATH=str(directory / "site"))
    assert len(parse_json_lines(result.stdout)[0]["steps"]) == 10
