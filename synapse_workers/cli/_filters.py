"""The run filter options that the `synapse runs` subcommands share."""

import functools
from collections.abc import Callable
from typing import Any, get_args

import click

from synapse_workers.run_filters import parse_label_pairs
from synapse_workers.runs import RunStatus

_OPTIONS = {
    "status": click.option("--status", type=click.Choice(get_args(RunStatus)), help="Match this status."),
    "workflow": click.option("--workflow", metavar="NAME", help="Match runs of this workflow."),
    "labels": click.option(
        "--label", "labels", metavar="NAME=VALUE", multiple=True, help="Match this label. Repeatable."
    ),
    "outcome": click.option("--outcome", help="Match runs in which a step had this outcome, such as denied."),
    "since": click.option(
        "--since", metavar="TIME", help='Match runs that started since this time: 1h, or "2026-03-01 09:30".'
    ),
    "until": click.option("--until", metavar="TIME", help="Match runs that started before this time."),
    "idempotency_key": click.option(
        "--key", "--idempotency-key", "idempotency_key", help="Match the run's idempotency key."
    ),
    "id_prefix": click.option("--id", "id_prefix", metavar="PREFIX", help="Match a prefix of the run id."),
    "search": click.option(
        "--search",
        metavar="TEXT",
        help="Match a label's value, NAME=VALUE, an idempotency key or an id prefix.",
    ),
}


def add_filter_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate the click function `command` with all filter options.

    It receives the options that the user gave as one `filters` dictionary, with the keywords that `Client`
    accepts.
    """

    @functools.wraps(command)
    def call_with_filters(**options: Any) -> Any:
        options["labels"] = parse_label_pairs(options["labels"]) or None
        filters = {name: value for name in _OPTIONS if (value := options.pop(name)) is not None}
        return command(filters=filters, **options)

    return functools.reduce(
        lambda function, option: option(function), reversed(_OPTIONS.values()), call_with_filters
    )
