"""Tools that a planner can call: Python functions, MCP servers and the built-in file tools."""
