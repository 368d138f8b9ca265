"""`synapse worker`: runs a worker, which executes the steps of the given workflows until it is stopped."""

import click

from synapse_workers.cli._options import no_check_option
from synapse_workers.workflow.definition import POOLS
lazy from synapse_workers.worker.main import run_worker


@click.command()
@click.argument("workflows", nargs=-1, required=True)
@click.option(
    "--pool",
    "pools",
    multiple=True,
    type=click.Choice(POOLS),
    help="Serve only this pool. Repeatable. Default: all.",
)
@click.option(
    "--concurrency",
    type=click.IntRange(1),
    help="Concurrent steps per pool. Default: 16 for rules, 64 for llm, the number of cores for solver.",
)
@click.option(
    "--processes",
    type=click.IntRange(1),
    help="Run this many worker processes, and restart any that crashes. --concurrency applies to each.",
)
@click.option("--host", help="This machine's name, for roles that are pinned to a host.")
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"]),
    default="info",
    help="The minimum level to log. Default: info.",
)
@no_check_option
def command(
    workflows: tuple[str, ...],
    pools: tuple[str, ...],
    concurrency: int | None,
    processes: int | None,
    host: str | None,
    log_level: str,
    no_check: bool,
) -> None:
    """Run a Celery worker for WORKFLOWS."""
    run_worker(
        *workflows,
        pools=pools,
        concurrency=concurrency,
        processes=processes,
        host=host,
        log_level=log_level,
        check=not no_check,
    )
