"""Registers the rulebook fixtures."""

from tests.support.rulebooks import decide, write_rulebook

__all__ = ["decide", "write_rulebook"]
