"""One real worker that serves a test module's named workflows, so that its tests share the startup cost."""

from contextlib import contextmanager

from tests.support.fleet import Fleet, RedisServer

# The keys of a role that passes its payload through.
PASSTHROUGH = 'rules = [{ outcome = "done" }]'


@contextmanager
def serve_workflows(directory, workflows, roles_module=None, *worker_arguments, **worker_env):
    """Start a Redis server and one worker, and stop both on exit.

    Args:
        directory: The fleet's working directory.
        workflows: The TOML text of each workflow, by name.
        roles_module: The source of `roles.py`, which the workflows can refer to.
        worker_arguments: Further arguments for `synapse worker`.
        worker_env: Further environment variables for the worker.

    Yields:
        The `Fleet`, with the loaded `workflows` by name and the `worker_process` as attributes.
    """
    fleet = Fleet(directory, RedisServer(directory))
    try:
        fleet.workflows = {
            name: fleet.create_workflow(text, roles_module, name) for name, text in workflows.items()
        }
        fleet.worker_process = fleet.start_worker(*fleet.workflows.values(), *worker_arguments, **worker_env)
        yield fleet
    finally:
        fleet.stop()


def run_named_workflow(fleet, name, **payload):
    """Run the workflow `name` of a `serve_workflows` fleet on `payload`, and return the ended run."""
    return fleet.run_workflow(fleet.workflows[name], payload)
