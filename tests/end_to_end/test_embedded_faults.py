"""Tests embedded mode with a full disk, a corrupt append-only file and a server that ignores SIGTERM."""

import fcntl
import json
import shlex
import subprocess

import psutil
import pytest

from solvers.confinement.sandbox import find_bubblewrap
from synapse_workers.embedded import server_supervisor
from tests.support.fleet import BIN_DIRECTORY, parse_json_lines, wait_until
from tests.support.programs import requires_program

pytestmark = requires_program("redis-server")
WORKFLOW_TOML = 'routes = ["a -> complete"]\nroles.a.call = "roles:fill_disk"'
ROLES_SOURCE = """
import contextlib, os

def fill_disk():
    # Fill the disk only once, because this step is retried after space is freed.
    with contextlib.suppress(OSError), open("home/padding", "ab", buffering=0) as file:
        os.remove("fill")
        while True:
            file.write(bytes(4096))
    return {"text": "x" * 20_000}
"""


def find_redis_finding(text):
    return next(finding for finding in json.loads(text)["findings"] if finding["name"] == "redis")


@pytest.mark.skipif(not find_bubblewrap(), reason="Mounting a small tmpfs needs bubblewrap.")
def test_full_disk_is_reported_and_unstored_run_is_not_shown_as_completed(embedded):
    embedded.create_workflow(WORKFLOW_TOML, ROLES_SOURCE)
    (home_directory := embedded.directory / "home").mkdir()
    steps = {
        "before": "synapse run flow.toml --json",
        "filling": "touch fill; synapse run flow.toml --json",
        "full": """printf '{"text": "%9000s"}' '' | synapse run flow.toml --json --inputs -""",
        "doctor": "synapse doctor --json",
        "fresh": "SYNAPSE_HOME=home/other synapse run flow.toml --json",
        "after": "rm home/padding; synapse run flow.toml --json",
        "stored": "synapse runs list --json",
    }
    script = "".join(f"{line} >{name}.out 2>{name}.err; echo $?\n" for name, line in steps.items())
    sandbox_command = [find_bubblewrap(), "--die-with-parent", "--dev-bind", "/", "/"]
    sandbox_command += ["--size", "1000000", "--tmpfs", home_directory]
    env = embedded.env | {"PATH": f"{BIN_DIRECTORY}:{embedded.env['PATH']}"}
    result = subprocess.run(
        [*sandbox_command, "sh", "-c", script],
        cwd=embedded.directory,
        env=env,
        capture_output=True,
        timeout=120,
    )
    output_by_step = {
        name: "\n".join(embedded.read_lines(f"{name}.out") + embedded.read_lines(f"{name}.err"))
        for name in steps
    }
    assert result.stdout.decode().split() == ["0", "2", "2", "1", "2", "0", "0"], output_by_step
    for name in ("filling", "full", "fresh"):
        assert "disk is full" in output_by_step[name] and "Free some space" in output_by_step[name], (
            output_by_step[name]
        )
        assert "completed" not in output_by_step[name] and "Traceback" not in output_by_step[name], (
            output_by_step[name]
        )
    assert "disk is full" in find_redis_finding(output_by_step["doctor"])["detail"]
    completed = {json.loads(output_by_step[name])["run_id"] for name in ("before", "after")}
    assert completed <= {
        run["run_id"] for run in parse_json_lines(output_by_step["stored"]) if run["status"] == "completed"
    }


def test_server_that_ignores_sigterm_is_killed(embedded):
    with (embedded.directory / "users.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        server_command = ["sh", "-c", "trap '' TERM; echo $$ > pid; exec sleep 100"]
        process = embedded.start_command(
            server_supervisor.__file__, "users.lock", *server_command, program="python"
        )
        (pid,) = wait_until(lambda: embedded.read_lines("pid"))
    assert process.wait(60) == 0 and not psutil.pid_exists(int(pid))


def test_corrupt_aof_error_gives_repair_command_that_keeps_runs(embedded):
    embedded.create_workflow(WORKFLOW_TOML, ROLES_SOURCE)
    run_id = json.loads(embedded.run_command("run", "flow.toml", "--json").stdout)["run_id"]
    (aof_path,) = embedded.directory.glob("home/redis/appendonlydir/*incr*")
    aof_path.write_bytes(aof_path.read_bytes() + bytes(4096))
    failed_result = embedded.run_command("runs", "list")
    assert (
        failed_result.returncode == 2
        and "append-only file that holds the runs is damaged" in failed_result.stderr
    )
    assert find_redis_finding(embedded.run_command("doctor", "--json").stdout)["state"] == "broken"
    repair_command = shlex.split(failed_result.stderr.partition("run: ")[2])
    subprocess.run(repair_command, input=b"y\n", check=True, capture_output=True)
    assert run_id in embedded.run_command("runs", "list").stdout
