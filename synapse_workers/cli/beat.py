"""`synapse beat`: runs the scheduler that starts the runs of scheduled workflows."""

import click

lazy from synapse_workers.worker.main import open_app, run_beat
lazy from synapse_workers.worker.options import WorkerOptions


@click.command()
@click.argument("workflows", nargs=-1, required=True)
def command(workflows: tuple[str, ...]) -> None:
    """Run Celery beat for the schedules of WORKFLOWS.

    Several instances can run at once: each tick is still sent only once.
    """
    with open_app(WorkerOptions.for_workflows(workflows)) as app:
        run_beat(app)
