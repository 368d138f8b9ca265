"""Helpers for tests that run the real `lantern` command and read its `--json` output."""

import json
import os

COLLECTOR_ROLES = {
    f"signal_{name}_collector" for name in ("memory", "cpu", "disk", "load", "uptime", "health")
}
# No machine reaches these thresholds, whatever else it is running.
UNREACHABLE_THRESHOLDS = {"memory": 101, "cpu": 101, "disk": 101, "load": 10000}


def make_threshold_flags(**levels):
    """Return `--threshold` flags with `levels`, and with unreachable levels for the other signals."""
    return [f"--threshold={name}={level}" for name, level in (UNREACHABLE_THRESHOLDS | levels).items()]


def find_step(run, role):
    """Return the step of the role signal_`role` in the JSON `run`, or None."""
    return next((step for step in run["steps"] if step["role"] == f"signal_{role}"), None)


def read_ticks(process):
    """Return the runs that the live `lantern --json` `process` has printed as complete lines."""
    assert process.poll() is None, process.log.read_text()
    return [json.loads(line) for line in process.out.read_text().split("\n")[:-1]]


def read_messages(process):
    """Return the text of each message in the runs that `process` has printed."""
    return [run["output"]["text"] for run in read_ticks(process) if find_step(run, "speaker")]


def install_stub_programs(fleet, **scripts):
    """Write each of `scripts` as a shell script in `fleet`, and return a PATH that finds them first.

    A stub called afplay replaces the audio player, because Lantern tries that one first.
    """
    for name, script in scripts.items():
        fleet.write_file(f"bin/{name}", f"#!/bin/sh\n{script}\n").chmod(0o755)
    return f"{fleet.directory / 'bin'}{os.pathsep}{os.environ['PATH']}"
