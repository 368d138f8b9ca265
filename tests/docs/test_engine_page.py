"""Runs the Python examples in docs/engine.md against a scripted model."""

import re

from tests.support.docs_pages import DOCS_DIRECTORY
from tests.support.scripted_model import ScriptedModel, make_tool_call_reply

PAGE_PATH = DOCS_DIRECTORY / "engine.md"


def test_engine_page_examples_run(monkeypatch, capsys):
    refund = make_tool_call_reply(("refund", {"order": "A-12", "amount": 80}))
    with ScriptedModel(
        [refund, make_tool_call_reply(("lookup_order", {"order": "A-12"})), refund, "Done."]
    ) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        for example in re.findall(r"```python\n(.*?)```", PAGE_PATH.read_text(), re.S):
            exec(example, {})
    output = capsys.readouterr().out
    assert output.startswith("alert {'paged': 'db'}")
    assert "may run only after lookup_order" in output
    assert output.count("tool_result refund") == 1
