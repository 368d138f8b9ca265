"""The built-in file tools: reading, listing and searching, their limits, and confinement to the root."""

import asyncio
import os

import pytest

from neuron_core import UsageError
from neuron_core.tools.files import file_tools


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "project"
    (root / "src").mkdir(parents=True)
    (root / "notes.md").write_text("Buy milk\nTODO: call Zoë\n")
    (root / "src/app.py").write_text("x = 1\n# todo later\n")
    # This sibling's path has the root's path as a string prefix, so a prefix check would accept it.
    (tmp_path / "project-private").mkdir()
    (tmp_path / "project-private/secret.txt").write_text("TODO classified")
    return root


@pytest.fixture
def call_tool(root):
    tools = {tool.name: tool for tool in file_tools(root)}
    return lambda name, **arguments: asyncio.run(tools[name].run(**arguments))


def test_files_are_read_listed_and_searched(call_tool, root):
    assert call_tool("read_file", path="notes.md").output == "Buy milk\nTODO: call Zoë\n"
    assert call_tool("read_file", path=str(root / "src/app.py"), start_line=2).output == "# todo later\n"
    assert call_tool("list_files").output == {"files": ["notes.md", "src/"]}
    assert call_tool("list_files", recursive=True).output == {"files": ["notes.md", "src/", "src/app.py"]}
    expected_match = {"path": "notes.md", "line": 2, "text": "TODO: call Zoë"}
    assert call_tool("search_text", pattern=r"TODO.*\bZoë\b").output == {"matches": [expected_match]}
    assert len(call_tool("search_text", pattern="todo", ignore_case=True).output["matches"]) == 2
    assert call_tool("search_text", pattern="TODO", path="src").output == {"matches": []}


@pytest.mark.parametrize(
    "path",
    [
        "..",
        "../project-private/secret.txt",
        "../project-private/absent.txt",
        "src/../../project-private",
        "{private}/secret.txt",
        "file-link",
        "directory-link",
        "directory-link/secret.txt",
        "loop/../file-link",
        "loop/../directory-link/secret.txt",
    ],
)
def test_paths_and_links_cannot_escape_root(call_tool, root, path):
    outside_directory = root.with_name("project-private")
    (root / "file-link").symlink_to(outside_directory / "secret.txt")
    (root / "directory-link").symlink_to(outside_directory)
    (root / "loop").symlink_to("loop")
    path = path.format(private=outside_directory)
    for result in (
        call_tool("read_file", path=path),
        call_tool("list_files", path=path),
        call_tool("search_text", pattern=".", path=path),
    ):
        assert "outside the root" in result.error and result.output is None
    assert call_tool("list_files", recursive=True).output == {"files": ["notes.md", "src/", "src/app.py"]}
    assert call_tool("search_text", pattern="classified").output == {"matches": []}


def test_links_within_the_root_work_and_do_not_loop(call_tool, root):
    (root / "alias.md").symlink_to("notes.md")
    (root / "src/up").symlink_to("..")
    assert call_tool("read_file", path="src/up/alias.md").output.startswith("Buy milk")
    assert [match["path"] for match in call_tool("search_text", pattern="milk").output["matches"]] == [
        "alias.md",
        "notes.md",
    ]


@pytest.mark.parametrize(
    ("path", "expected_message"),
    [
        ("note.md", 'Did you mean "notes.md"?'),
        ("docs/guide/index.html", '"." holds: notes.md, src/'),
        ("src", "is a folder"),
        ("photo.png", "not a text file"),
        ("pipe", "not an ordinary file"),
        ("a\0b", "not a path"),
        ("x" * 5000, "does not exist"),
    ],
    ids=lambda value: value[:20].replace("\0", ""),
)
def test_unreadable_path_is_explained_and_skipped_by_search(call_tool, root, path, expected_message):
    if path == "photo.png":
        (root / path).write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR milk")
    if path == "pipe":
        os.mkfifo(root / path)
    assert expected_message in call_tool("read_file", path=path).error
    assert len(call_tool("search_text", pattern="milk").output["matches"]) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_windows_text_is_read(call_tool, root, encoding):
    (root / "menu.txt").write_bytes("café\r\nthé\r\n".encode(encoding))
    assert call_tool("read_file", path="menu.txt").output == "café\nthé\n"
    assert call_tool("search_text", pattern="^café$").output["matches"][0]["line"] == 1


def test_long_file_is_paginated_without_loss(call_tool, root):
    text = "".join(f"line {number}\n" for number in range(3000))
    (root / "long.txt").write_text(text)
    first_page, _, note = call_tool("read_file", path="long.txt").output.partition("[The file goes on: ")
    remainder = call_tool(
        "read_file", path="long.txt", start_line=int(note.split("=")[1].rstrip(".]"))
    ).output
    assert first_page + remainder == text
    assert "ends at line 3000" in call_tool("read_file", path="long.txt", start_line=4000).error


def test_truncated_result_is_marked(call_tool, root):
    for number in range(510):
        (root / f"{number}.txt").write_text("hay " * 100 + "needle" + " hay" * 100)
    listing, search = call_tool("list_files").output, call_tool("search_text", pattern="needle").output
    assert len(listing["files"]) == 500 and "incomplete" in listing
    assert len(search["matches"]) == 100 and "incomplete" in search
    assert "needle" in search["matches"][0]["text"] and len(search["matches"][0]["text"]) == 200
    (root / "wide.txt").write_text("x" * 50_000)
    assert call_tool("read_file", path="wide.txt").output == "x" * 20_000 + "\n[Line 1 is cut short.]\n"


def test_match_late_in_very_long_line_is_found(call_tool, root):
    (root / "bundle.js").write_text("x" * 1_500_000 + "needle\nneedle\n")
    assert [match["line"] for match in call_tool("search_text", pattern="needle").output["matches"]] == [1, 2]


@pytest.mark.parametrize(
    ("pattern", "expected_message"),
    [
        ("(a|aa)+$", "takes too long"),
        ("((a{999}){999}){999}", "too large"),
        ("call(", "not a regular expression"),
    ],
)
def test_invalid_or_slow_pattern_is_an_error(call_tool, root, pattern, expected_message):
    (root / "a.txt").write_text("a" * 80 + "!")
    assert expected_message in call_tool("search_text", pattern=pattern).error


def test_missing_root_is_a_usage_error(tmp_path):
    with pytest.raises(UsageError, match="is not a directory"):
        file_tools(tmp_path / "absent")


@pytest.fixture
def dotfiles(root):
    (root / ".env").write_text("KEY=classified")
    (root / "src/.private").mkdir()
    (root / "src/.private/key.txt").write_text("classified")
    (root / "file_link").symlink_to(".env")
    (root / "directory_link").symlink_to("src/.private")


@pytest.mark.usefixtures("dotfiles")
@pytest.mark.parametrize(
    "path",
    [
        ".env",
        ".absent",
        "src/../.env",
        "src/.private",
        "src/.private/../app.py",
        "file_link",
        "directory_link/key.txt",
    ],
)
def test_dotfile_path_is_refused(call_tool, path):
    for name, arguments in (("read_file", {}), ("list_files", {}), ("search_text", {"pattern": "."})):
        assert "begin with a dot" in call_tool(name, path=path, **arguments).error


@pytest.mark.usefixtures("dotfiles")
def test_dotfiles_are_omitted_from_listings_searches_and_suggestions(call_tool):
    assert call_tool("list_files", recursive=True).output == {"files": ["notes.md", "src/", "src/app.py"]}
    assert call_tool("search_text", pattern="classified").output == {"matches": []}
    assert ".env" not in call_tool("read_file", path="env").error


@pytest.mark.usefixtures("dotfiles")
def test_dotfiles_are_read_on_request_and_root_may_be_dot_directory(root):
    assert asyncio.run(file_tools(root, dotfiles=True)[0].run(path=".env")).output == "KEY=classified"
    assert asyncio.run(file_tools(root / "src/.private")[0].run(path="key.txt")).output == "classified"
