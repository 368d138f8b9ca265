"""The fixture that runs `synapse eval` in the test's process."""

import json

import pytest
from click.testing import CliRunner

from synapse_workers.cli import synapse


@pytest.fixture
def run_eval(tmp_path):
    """A function that writes `records` to a file, and evaluates the scripted model `server` on them."""

    def invoke_eval(records, server, *options):
        path = tmp_path / "set.jsonl"
        path.write_text(records if isinstance(records, str) else "\n".join(map(json.dumps, records)))
        env = {"SYNAPSE_HOME": str(tmp_path / "home"), **(server.env if server else {})}
        return CliRunner().invoke(synapse, ["eval", str(path), "--max-proposals", "1", *options], env=env)

    return invoke_eval
