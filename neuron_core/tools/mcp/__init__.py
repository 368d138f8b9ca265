"""A client for Model Context Protocol (MCP) servers, which exposes their tools to the engine."""

from neuron_core.tools.mcp.server import McpError, McpServer

__all__ = ["McpError", "McpServer"]
