"""A real MCP server for tests. `python mcp_server.py` serves stdio, and `python mcp_server.py PORT` serves
HTTP.
"""

import asyncio
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Image
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ListToolsResult, ToolAnnotations


class PagedServer(MCPServer):
    """Lists three tools on each page, with a cursor that never ends."""

    async def _handle_list_tools(self, context, params):
        tools = await self.list_tools()
        start = int(params.cursor) if params and params.cursor else 0
        # The last page's cursor points back to the second page, as a faulty server's might.
        next_start = start + 3 if start + 3 < len(tools) else 3
        return ListToolsResult(tools=tools[start : start + 3], next_cursor=str(next_start))


server = PagedServer("test")


@server.tool(annotations=ToolAnnotations(idempotent_hint=True))
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def get_process_info(context: Context) -> dict[str, Any]:
    request = context.request_context
    headers = dict(request.request.headers) if request.request else {}
    return {"pid": os.getpid(), "env": dict(os.environ), "meta": request.meta, "headers": headers}


@server.tool(name="orders.lookup", annotations=ToolAnnotations(read_only_hint=True))
def lookup_order(order: str) -> dict:
    return {"order": order, "total": 40}


@server.tool(annotations=ToolAnnotations(destructive_hint=True))
def raise_tool_error() -> str:
    raise ToolError(f"the token {os.environ.get('TOKEN')} has expired")


@server.tool()
def get_image() -> Image:
    return Image(data=b"not really", format="png")


@server.tool()
async def wait_for_file(path: str) -> str:
    while not Path(path).exists():
        await asyncio.sleep(0.02)
    return "there"


@server.tool()
async def hang_server(pid_file: str) -> str:
    """Start a child process, write both pids to `pid_file`, and block the event loop, ignoring SIGTERM."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "300"])
    Path(f"{pid_file}.part").write_text(f"{os.getpid()} {child.pid}")
    os.rename(f"{pid_file}.part", pid_file)
    time.sleep(300)
    return "thawed"


@server.tool()
def crash_server() -> str:
    print(f"out of luck with {os.environ.get('TOKEN')}", file=sys.stderr, flush=True)
    os._exit(3)


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        print("A banner, which is not JSON.", flush=True)
        server.run()
