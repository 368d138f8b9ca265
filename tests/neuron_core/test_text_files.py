"""Encoding detection for text files, and UTF-8 standard input."""

import io
import sys

import pytest

from neuron_core.errors import UsageError
from neuron_core.text_files import read_standard_input, read_text


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encoding_and_newlines_are_normalized(tmp_path, encoding, newline):
    text = "name = 'Zoë'\nprice = '5 €'\n"
    (tmp_path / "file").write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "file") == text


def test_binary_file_is_rejected(tmp_path):
    (tmp_path / "book.xlsx").write_bytes(b"PK\3\4\x14\0\6\0\x08\0\0\0!\0" + bytes(200))
    with pytest.raises(UsageError, match="not a text file"):
        read_text(tmp_path / "book.xlsx")


def test_error_names_missing_file(tmp_path):
    with pytest.raises(UsageError, match=r"gone\.txt: No such file"):
        read_text(tmp_path / "gone.txt")


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ("Zoë;".encode("cp1252"), "Zoë;"),
        ("ÄÖÜßéèàç".encode(), "ÄÖÜßéèàç"),
        (b"plain\n" * 5000 + b"\xe9\n", "plain\n" * 5000 + "é\n"),
        (("x" + "é" * 3_000_000).encode(), "x" + "é" * 3_000_000),
        (("😀" * 400).encode("utf-16"), "😀" * 400),
        ("".encode("utf-16"), ""),
    ],
    ids=["short", "only accents", "late accent", "sample ends inside a character", "surrogates", "empty"],
)
def test_ambiguous_sample_is_decoded_correctly(tmp_path, data, text):
    (tmp_path / "file").write_bytes(data)
    assert read_text(tmp_path / "file") == text


def test_encoding_change_after_sample_is_reported(tmp_path):
    (tmp_path / "file").write_bytes("é\n".encode() * 2_000_000 + b"\xe9\n")
    with pytest.raises(UsageError, match="file is not valid utf-8"):
        read_text(tmp_path / "file")


def test_standard_input_must_be_utf8(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Zoë\r\n".encode("utf-8-sig"))))
    assert read_standard_input() == "Zoë\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Zoë\n".encode("cp1252"))))
    with pytest.raises(UsageError, match="Standard input is not valid utf-8"):
        read_standard_input()
