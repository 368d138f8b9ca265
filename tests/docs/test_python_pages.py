"""Runs the examples in docs/testing.md, docs/pydantic.md and docs/chat.md as separate processes."""

from tests.support.docs_pages import DOCS_DIRECTORY, find_code_blocks
from tests.support.scripted_model import ScriptedModel, make_streamed_reply


def write_named_blocks(fleet, page_name):
    """Write each code block that starts with a "# FILE" comment to that file, and return the others."""
    page = (DOCS_DIRECTORY / page_name).read_text()
    code_blocks = find_code_blocks(page, "toml") + find_code_blocks(page, "python")
    for text in code_blocks:
        if text.startswith("# "):
            fleet.write_file(text.split()[1], text)
    return [text for text in code_blocks if not text.startswith("# ")]


def test_documented_tests_pass(embedded):
    assert write_named_blocks(embedded, "testing.md") == write_named_blocks(embedded, "pydantic.md") == []
    result = embedded.run_command(program="pytest")
    assert " 3 passed" in result.stdout, result.stdout


def test_chat_example_keeps_conversation_history(embedded):
    [program] = write_named_blocks(embedded, "chat.md")
    with ScriptedModel([make_streamed_reply("Hello."), make_streamed_reply("Ann", ".")]) as model:
        result = embedded.run_command("-c", program, program="python", **model.env)
    assert result.stdout.endswith("=> {'text': 'Ann.'}\n"), result.stderr
    assert [message["role"] for message in model.requests[1]["messages"]][1:] == ["user", "assistant", "user"]
