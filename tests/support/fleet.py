"""Runs real Redis servers and `synapse` processes for tests. tests/conftest.py wraps them in fixtures."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import textwrap
import time
from functools import cached_property
from pathlib import Path

import psutil
import redis

from synapse_workers import Client, load_workflow
from tests.support.programs import find_program_or_skip

BIN_DIRECTORY = Path(sys.executable).parent


def wait_until(condition, timeout_seconds=60):
    """Poll `condition` and return its first truthy value. Fail the test after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} is still false after {timeout_seconds} s."
        time.sleep(0.03)
    return value


def find_free_port():
    """Return a free loopback port below the ephemeral range, where no outgoing connection can take it."""
    while True:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", 15_000 + secrets.randbelow(15_000)))
            return probe.getsockname()[1]


def parse_json_lines(text):
    """Parse each line of `text` as JSON."""
    return [json.loads(line) for line in text.splitlines()]


def find_processes_with_env(variable, value):
    """Return the processes whose environment `variable` is `value`, or whose directory is under `value`."""
    processes = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(variable) == value or process.cwd().startswith(value):
                processes.append(process)
    return processes


class RedisServer:
    """A running redis-server on a free loopback port, with its append-only file in `directory`.

    `{port}` in `options` and `url` is replaced with that port.

    Attributes:
        url: The server's URL.
        process: The server's `Popen`.
        client: A redis-py client that decodes responses and does not retry.
    """

    def __init__(self, directory, *options, url="redis://127.0.0.1:{port}/0"):
        self.directory, self.port = directory, find_free_port()
        self.url = url.format(port=self.port)
        self.options = [option.format(port=self.port) for option in options]
        self.start()

    def start(self):
        """Start the server, or restart it with its stored data after `kill`, and wait until it responds."""
        command = [find_program_or_skip("redis-server"), "--port", str(self.port), "--bind", "127.0.0.1"]
        command += ["--appendonly", "yes", "--appendfsync", "always", "--save", "", *self.options]
        self.process = subprocess.Popen(command, cwd=self.directory, stdout=subprocess.DEVNULL)
        self.client = redis.Redis.from_url(self.url, decode_responses=True, retry=None)
        wait_until(self._is_responding)

    def kill(self):
        """Send SIGKILL to the server and wait for it to exit."""
        self.process.kill()
        self.process.wait()

    def _is_responding(self):
        assert self.process.poll() is None, f"redis-server exited with status {self.process.returncode}."
        with contextlib.suppress(redis.RedisError):
            return self.client.ping()


class Fleet:
    """A project directory and the commands that a test runs in it.

    Attributes:
        directory: The working directory of every command.
        server: The Redis server, or None for embedded mode.
        env: The environment of every command. A method's `**env` adds to it.
        processes: The background processes, which `stop` kills.
    """

    def __init__(self, directory, server):
        self.directory, self.server = directory, server
        self.env = {**os.environ, "SYNAPSE_HOME": str(directory / "home"), "SYNAPSE_LEASE_SECONDS": "3"}
        if server:
            self.env["SYNAPSE_REDIS_URL"] = server.url
        self.processes = []

    @cached_property
    def client(self):
        """A `Client` for the fleet's Redis."""
        return Client(self.env["SYNAPSE_REDIS_URL"])

    def write_file(self, name, text):
        """Write `text`, dedented, to the relative path `name`, and return the file's path."""
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def create_workflow(self, text, code=None, name="flow"):
        """Write `text` to `name`.toml and any `code` to roles.py, and return the loaded workflow."""
        if code:
            self.write_file("roles.py", code)
        return load_workflow(self.write_file(f"{name}.toml", text))

    def run_command(self, *arguments, program="synapse", input=None, **env):
        """Run `program` with `arguments` and the standard `input`, and return its `CompletedProcess`."""
        command = [BIN_DIRECTORY / program, *map(str, arguments)]
        options = {"env": self.env | env, "cwd": self.directory, "capture_output": True, "text": True}
        return subprocess.run(command, input=input or "", timeout=120, **options)

    def start_command(self, *arguments, program="synapse", **env):
        """Start `program` with `arguments` in a new session.

        Returns:
            Its `Popen`, with two more attributes: `out` and `log`, the paths of its stdout and stderr files.
        """
        stdout_path, stderr_path = (
            self.directory / f"{len(self.processes)}.{suffix}" for suffix in ("out", "log")
        )
        with stdout_path.open("w") as stdout, stderr_path.open("w") as stderr:
            process = subprocess.Popen(
                [BIN_DIRECTORY / program, *map(str, arguments)],
                env=self.env | env,
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        process.out, process.log = stdout_path, stderr_path
        self.processes.append(process)
        return process

    def start_worker(self, *arguments, check=False, **env):
        """Start `synapse worker`, wait until it is ready, and return it. An argument may be a `Workflow`.

        Without `check` it passes `--no-check`, since tests of run-time failures need workflows with errors.
        """
        arguments += () if check else ("--no-check",)
        process = self.start_command(
            "worker", *(getattr(argument, "path", argument) for argument in arguments), **env
        )
        wait_until(lambda: process.poll() is not None or " ready." in process.log.read_text())
        assert process.poll() is None, process.log.read_text()
        return process

    def run_workflow(self, workflow, payload=None):
        """Submit a run of `workflow` with the input `payload`, and return it once it has ended."""
        return self.client.wait(self.client.submit(workflow, payload), timeout=90)

    def read_lines(self, name):
        """Return the lines of the file `name` in `directory`, or an empty list if it does not exist."""
        path = self.directory / name
        return path.read_text().splitlines() if path.exists() else []

    def stop(self):
        """Kill all processes and the server, and print each process's log for pytest's failure report."""
        for process in self.processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            print(f"--- {process.args}\n{process.log.read_text()[-3000:]}")
        if "client" in self.__dict__:
            self.client.close()
        if self.server:
            self.server.kill()
