"""A FastAPI chat app that runs assistant.toml for each message. Start it with: uvicorn app:app"""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

from fastapi import Body, Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse

from synapse_workers import AsyncClient, InvalidInput, load_workflow

PROJECT_DIRECTORY = Path(__file__).parent
WORKFLOW = load_workflow(PROJECT_DIRECTORY / "assistant.toml")


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict]:
    """Open one client for the app's lifetime, and start a worker if there is no fleet."""
    async with AsyncClient() as client:
        if client.embedded:  # With SYNAPSE_REDIS_URL, the fleet's workers execute the runs.
            await client.start_worker(WORKFLOW)
        yield {"synapse": client}


def get_client(request: Request) -> AsyncClient:
    """Return the client that `lifespan` stored in the state of `request`."""
    return request.state.synapse


app = FastAPI(lifespan=lifespan)
ClientDependency = Annotated[AsyncClient, Depends(get_client)]


@app.exception_handler(InvalidInput)
@app.exception_handler(RequestValidationError)
def handle_invalid_input(request: Request, error: Exception) -> JSONResponse:
    """Respond with status 422 and the message of `error`."""
    # FastAPI's default response echoes the input, and fails on invalid Unicode such as a lone surrogate.
    problem = error.errors()[0]["msg"] if isinstance(error, RequestValidationError) else str(error)
    return JSONResponse({"error": problem}, status_code=422)


@app.get("/", include_in_schema=False)
def get_chat_page() -> FileResponse:
    """Serve the chat page."""
    return FileResponse(PROJECT_DIRECTORY / "chat.html")


@app.post("/chats/{conversation}")
async def post_message(
    conversation: str, message: Annotated[str, Body(embed=True, max_length=2000)], client: ClientDependency
) -> StreamingResponse:
    """Stream JSON lines. Each `draft` replaces the previous one, and the last has `answer` or `error`."""
    run_id = await client.submit(WORKFLOW, {"conversation": conversation, "message": message})
    lines = (json.dumps(update) + "\n" async for update in stream_reply(client, run_id))
    return StreamingResponse(lines, media_type="application/x-ndjson")


async def stream_reply(client: AsyncClient, run_id: str) -> AsyncIterator[dict]:
    """Convert the events of the run `run_id` to updates for the page."""
    draft = ""
    async for event in client.events(run_id):
        if event.type == "text_delta":
            draft = draft[: event.data["offset"]] + event.data["text"]
            yield {"draft": draft}
        elif event.type == "text_rejected":
            yield {"draft": ""}
        elif event.type == "tool_result":
            yield {"tool": event.data["tool"]}
    run = await client.get(run_id)
    yield {"answer": run.output["text"]} if run.output else {"error": run.error or run.status}


@app.get("/chats/{conversation}")
async def get_history(conversation: str, client: ClientDependency) -> list[dict]:
    """Return the remembered exchanges of `conversation`."""
    exchanges = await client.memory(WORKFLOW, "chat", conversation)
    return [{"message": exchange.input["message"], "answer": exchange.answer} for exchange in exchanges]


@app.delete("/chats/{conversation}", status_code=204)
async def delete_conversation(conversation: str, client: ClientDependency) -> None:
    """Delete the memory of `conversation`."""
    await client.forget(WORKFLOW, "chat", conversation)
