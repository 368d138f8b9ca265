"""Runs the tutorial and the README's example, and checks the command reference and every relative link."""

import re
import shlex
from pathlib import Path

import click
import pytest

from synapse_workers import Settings
from synapse_workers.cli import synapse
from tests.support.fleet import wait_until

REPOSITORY_ROOT = Path(__file__).parents[2]
PAGES = [
    *REPOSITORY_ROOT.glob("*.md"),
    *REPOSITORY_ROOT.glob("docs/*.md"),
    *REPOSITORY_ROOT.glob("examples/*/README.md"),
]


def test_tutorial_commands_print_documented_output(fleet):
    redis_url, run_id = fleet.env.pop("SYNAPSE_REDIS_URL"), ""

    def run_and_match_output(words, expected):
        nonlocal run_id
        result = fleet.run_command(*words[1:], program=words[0])
        run_id = next(iter(re.findall(r"\b[0-9a-f]{20}\b", result.stdout)), run_id)
        patterns = (re.escape(line.replace("RUN_ID", run_id)).replace(r"\.\.\.", ".*") for line in expected)
        print(words, result.stdout, result.stderr)
        matches_output = all(re.search(f"^{pattern}$", result.stdout, re.MULTILINE) for pattern in patterns)
        return matches_output and result.returncode == ("broken" in result.stdout)

    page = (REPOSITORY_ROOT / "docs/tutorial.md").read_text()
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        if language in ("toml", "python"):
            fleet.write_file(text.split()[1], text)
        elif language == "diff":
            old, new = (line[1:] for line in text.splitlines())
            fleet.write_file(
                "workflow.toml", (fleet.directory / "workflow.toml").read_text().replace(old, new)
            )
        elif language == "sh":
            fleet.env["SYNAPSE_REDIS_URL"] = redis_url
        for command, *expected in map(str.splitlines, re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]):
            words = shlex.split(command.replace("RUN_ID", run_id))
            if words[0] == "cd":
                fleet.directory /= words[1]
            elif words[-1] == "&":
                fleet.start_worker(*words[2:-1], check=True)
            elif words[1:3] in (["runs", "list"], ["runs", "show"]):
                wait_until(lambda words=words, expected=expected: run_and_match_output(words, expected))
            else:
                assert run_and_match_output(words, expected), command


def test_readme_matches_check_output(embedded):
    page = (REPOSITORY_ROOT / "README.md").read_text()
    text = re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1]
    documented_outputs = re.findall(r"\$ synapse check refund.toml\n(.*?)```", page, re.DOTALL)
    for version, expected_output in zip(
        (text, text.replace("> 100", "> 1000")), documented_outputs, strict=True
    ):
        assert (
            embedded.run_command("check", embedded.write_file("refund.toml", version)).stdout
            == expected_output
        )


def iterate_commands(group, name):
    for command_name in group.list_commands(click.Context(group)):
        command = group.get_command(click.Context(group), command_name)
        if isinstance(command, click.Group):
            yield from iterate_commands(command, f"{name} {command_name}")
        else:
            yield f"{name} {command_name}", command


def test_command_reference_lists_every_option_and_setting():
    page = (REPOSITORY_ROOT / "docs/commands.md").read_text()
    filters = re.search(r"The \[filters\].*?\n\n", page, re.DOTALL)[0]
    for name, command in iterate_commands(synapse, "synapse"):
        (row,) = re.findall(rf"^\| `{name}[ `].*?\|(.*?)\|", page, re.MULTILINE)
        options = {
            option.opts[0]
            for option in command.params
            if isinstance(option, click.Option) and not option.hidden
        }
        assert set(re.findall(r"`(--[\w-]+)`", row.replace("filters", filters))) == options, name
    assert [name for name in Settings.model_fields if f"`SYNAPSE_{name.upper()}`" not in page] == []


def list_heading_anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?ms)^```.*?^```", "", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY_ROOT)))
def test_every_relative_link_resolves(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in list_heading_anchors(target)), (file, anchor)
