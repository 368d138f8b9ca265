"""Options that several commands accept, and the parsing of their values."""

from typing import Any

import click

from neuron_core.errors import UsageError
from synapse_workers.payloads import decode_json

no_check_option = click.option(
    "--no-check", is_flag=True, help="Start without checking, to finish runs on a file that has errors."
)


def parse_json_option(text: str, option: str) -> Any:
    """Parse `text`, the value of the command-line `option`, as JSON.

    Raises:
        UsageError: `text` is not valid JSON. The message names `option`.
    """
    try:
        return decode_json(text)
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise UsageError(
            f"""{option} is not JSON: {reason}. An example of the syntax is {option} '{{"name": 1}}'."""
        ) from None
