"""The error that ends a solve with the status `error`.

This module imports nothing, because the confined solver processes import it too.
"""


class ProgramRejectedError(Exception):
    """A program or a model's reply is invalid or not allowed, or its solver cannot run.

    The message says what to change. It becomes the proof's `error`, which the agent sends to the model as
    feedback.
    """
