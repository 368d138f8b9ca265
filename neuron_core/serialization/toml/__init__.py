"""TOML parsing for workflow files and rulebooks, with line numbers and hints for error messages."""
