"""The base exception classes of all Synapse packages."""


class SynapseError(Exception):
    """The base class of the errors that Synapse raises deliberately."""


class UsageError(SynapseError):
    """An invalid file, setting or argument. The message gives its location and how to correct it."""
