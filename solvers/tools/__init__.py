"""Agent tools that run on a solver backend: the built-in `calculate`, and the `verified_tool` decorator."""
