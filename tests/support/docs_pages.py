"""Locates the Markdown pages in docs/ and extracts their code blocks, so that tests can run them."""

import re
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def find_code_blocks(page, language):
    """Return the contents of each fenced block of `language` in the Markdown text `page`."""
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
