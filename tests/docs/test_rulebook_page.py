"""Runs the examples of docs/rulebooks.md."""

import shlex

import pytest
from click.testing import CliRunner

from synapse_workers.cli import synapse
from tests.support.docs_pages import DOCS_DIRECTORY, find_code_blocks

PAGE = (DOCS_DIRECTORY / "rulebooks.md").read_text()


@pytest.fixture(autouse=True)
def write_example_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for text in find_code_blocks(PAGE, "toml"):
        (tmp_path / text.split()[1]).write_text(text)


@pytest.mark.parametrize(
    "transcript", find_code_blocks(PAGE, "console"), ids=range(len(find_code_blocks(PAGE, "console")))
)
def test_transcript_matches_command_output(transcript):
    command, expected_output = transcript.split("\n", 1)
    assert CliRunner().invoke(synapse, shlex.split(command)[2:]).output == expected_output


@pytest.mark.parametrize("file_name", ["leave.toml", "requests.toml"])
def test_example_files_pass_strict_check(file_name):
    result = CliRunner().invoke(synapse, ["check", "--strict", file_name])
    assert result.exit_code == 0, result.output


def test_python_example_prints_decision(capsys):
    exec(find_code_blocks(PAGE, "python")[0], {})
    assert capsys.readouterr().out == "decided {'qualifies': False}\n"
