"""Tests of the solver sandbox with real processes: isolation, limits, cleanup and the warm pool."""

import asyncio
import contextlib
import os
import subprocess
import sys
import time

import psutil
import pytest

from solvers.backends import Z3Backend
from solvers.confinement import LimitExceededError, run_confined, sandbox
from solvers.confinement.warm_pool import WarmPool
from solvers.proof import ConstraintSet

NONTERMINATING_SOURCE = """(declare-const a Int) (declare-const b Int) (declare-const c Int)
(assert (and (> a 0) (> b 0) (> c 0) (= (+ (* a a a) (* b b b)) (* c c c))))"""
TRIVIAL_PROGRAM = ConstraintSet(language="smtlib", source="(declare-const n Int) (assert (= n 1))")


@pytest.fixture(params=["as installed", "without bubblewrap"])
def sandbox_mode(request, monkeypatch):
    """Run the test with bubblewrap as it is installed, and again with it disabled."""
    if request.param == "without bubblewrap":
        monkeypatch.setattr(sandbox, "find_bubblewrap", lambda: None)
    return request.param


def run_shell(script, timeout_seconds=30, **options):
    return run_confined(["/bin/sh", "-c", script], timeout_seconds=timeout_seconds, **options)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def filter_running(processes):
    running = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            running += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return running


def find_descendants(command_substring, pid=None):
    matches = []
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            matches += [process] * (command_substring in " ".join(process.cmdline()))
    return matches


def test_job_receives_stdin_and_files_but_not_environment(sandbox_mode, monkeypatch):
    monkeypatch.setenv("SYNAPSE_API_KEY", "hunter2")
    result = asyncio.run(run_shell("cat a; wc -c; env; pwd; exit 3", stdin="x" * 300_000, files={"a": "é "}))
    assert result.returncode == 3 and result.stdout.split()[:2] == ["é", "300000"]
    assert "hunter2" not in result.stdout
    assert not os.path.exists(result.stdout.split()[-1])


def test_outside_files_are_hidden_exactly_when_bubblewrap_works(tmp_path):
    (tmp_path / "secret").write_text("424242")
    result = asyncio.run(run_shell(f"cat {tmp_path}/secret; touch {tmp_path}/marker"))
    is_exposed = sandbox.find_bubblewrap() is None
    assert ("424242" in result.stdout, (tmp_path / "marker").exists()) == (is_exposed, is_exposed)


def test_installed_but_broken_bubblewrap_is_not_used(tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert sandbox.find_bubblewrap.__wrapped__() is None


def test_output_and_memory_limits_are_enforced(sandbox_mode):
    with pytest.raises(LimitExceededError, match="wrote more than"):
        asyncio.run(run_shell("yes"))
    assert (
        asyncio.run(run_shell("dd if=/dev/zero of=/dev/null bs=200M count=1", memory_mb=100)).returncode != 0
    )


def test_memory_is_polled_without_address_space_limit(monkeypatch):
    monkeypatch.setattr(sandbox, "HAS_ADDRESS_SPACE_LIMIT", False)
    with pytest.raises(LimitExceededError, match="out of memory: its limit is 50 MiB"):
        asyncio.run(run_shell("dd if=/dev/zero bs=80M count=1 | sleep 60", memory_mb=50))
    assert asyncio.run(run_shell("sleep 0.3", memory_mb=50)).returncode == 0


@pytest.mark.parametrize("error_type", [LimitExceededError, asyncio.CancelledError])
def test_stopped_job_leaves_no_descendants(sandbox_mode, error_type):
    async def start_and_stop_job():
        job = asyncio.create_task(
            run_shell("sleep 987 & sleep 987", timeout_seconds=1 if error_type is LimitExceededError else 60)
        )
        while len(processes := find_descendants("sleep 987")) < 3 and not job.done():
            await asyncio.sleep(0.01)
        if error_type is asyncio.CancelledError:
            job.cancel()
        with pytest.raises(error_type):
            await job
        return processes

    processes = asyncio.run(start_and_stop_job())
    wait_until(lambda: not filter_running(processes))


def test_no_process_outlives_killed_caller(sandbox_mode):
    script = f"""
import asyncio, sys
from solvers.confinement import sandbox
from solvers.backends import Z3Backend
from solvers.confinement import run_confined
from solvers.confinement.warm_pool import WarmPool
from solvers.proof import ConstraintSet
if {sandbox_mode == "without bubblewrap"}:
    sandbox.find_bubblewrap = lambda: None
async def main():
    await Z3Backend().solve(ConstraintSet(language="smtlib", source="(assert (= 1 1))"), 60)
    jobs = asyncio.gather(
        Z3Backend().solve(ConstraintSet(language="smtlib", source={NONTERMINATING_SOURCE!r}), 600),
        run_confined(["/bin/sh", "-c", "trap '' TERM; sleep 986 & sleep 986"], timeout_seconds=600),
    )
    await asyncio.sleep(0.2)
    print("solving", flush=True)
    await jobs
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as caller:
        try:
            assert caller.stdout.readline() == b"solving\n"
            wait_until(lambda: len(find_descendants("sleep 986", caller.pid)) >= 3)
            processes = find_descendants("", caller.pid)
            assert find_descendants("z3.job", caller.pid)
        finally:
            caller.kill()
    wait_until(lambda: not filter_running(processes))


def test_warm_process_is_reused_across_loops_and_replaced_when_it_dies():
    assert asyncio.run(Z3Backend().solve(TRIVIAL_PROGRAM, 60)).is_verified
    warm_processes = find_descendants("z3.job")
    assert asyncio.run(Z3Backend().solve(TRIVIAL_PROGRAM, 60)).is_verified
    assert warm_processes and set(find_descendants("z3.job")) == set(warm_processes)
    for process in warm_processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not filter_running(warm_processes))
    assert asyncio.run(Z3Backend().solve(TRIVIAL_PROGRAM, 60)).is_verified


def test_cancelled_solve_kills_process_and_next_solve_succeeds():
    async def cancel_then_solve():
        await Z3Backend().solve(TRIVIAL_PROGRAM, 60)
        initial_processes = find_descendants("z3.job")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(
                Z3Backend().solve(ConstraintSet(language="smtlib", source=NONTERMINATING_SOURCE), 600), 0.2
            )
        wait_until(lambda: len(filter_running(initial_processes)) < len(initial_processes))
        return await Z3Backend().solve(TRIVIAL_PROGRAM, 60)

    assert asyncio.run(cancel_then_solve()).model == {"n": 1}


def test_startup_time_does_not_count_against_timeout():
    pool = WarmPool("solvers.backends.sympy.job", {"sympy": "sympy", "mpmath": "mpmath"})
    # 0.5 s is much shorter than SymPy's startup, and much longer than the addition.
    proof = asyncio.run(pool.solve(ConstraintSet(language="sympy", source="1 + 1"), 0.5))
    pool.close()
    assert proof.model == {"result": 2}
