"""A workflow whose first step blocks until a test releases it, so that a fault can interrupt that step.

The step appends its worker's pid to the file `started`, and then waits for the file `go` to exist.
"""

from tests.support.fleet import wait_until

BLOCKING_ROLES_SOURCE = """
import os, signal, time
from neuron_core import tool

def record_pid(name):
    with open(name, "a") as file:
        print(os.getpid(), file=file)

def block(payload):
    record_pid("started")
    while not os.path.exists("go"):
        time.sleep(0.02)
    return {"pid": os.getpid()}

unsafe = tool(block, repeatable=False)

def after(payload):
    record_pid("after")
    return payload

def poison(payload):
    time.sleep(0.1)
    if payload["poison"]:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.3)
    return payload

def work(payload):
    return payload
"""
BLOCKING_WORKFLOW_TOML = """
routes = ["block -> after", "after -> complete"]
roles.block.call = "roles:block"
roles.after.call = "roles:after"
"""


def start_blocked_run(fleet, workflow_toml=BLOCKING_WORKFLOW_TOML, **env):
    """Start a worker with `env` and a run of `workflow_toml`, and wait until its first step blocks.

    Returns:
        The workflow, the worker's process and the run's id.
    """
    workflow = fleet.create_workflow(workflow_toml, BLOCKING_ROLES_SOURCE)
    worker = fleet.start_worker(workflow, **env)
    run_id = fleet.client.submit(workflow)
    wait_until(lambda: fleet.read_lines("started"))
    return workflow, worker, run_id


def unblock_and_wait(fleet, run_id):
    """Release every blocked step in `fleet`, and return the run `run_id` once it has ended."""
    fleet.write_file("go", "")
    return fleet.client.wait(run_id, 90)
