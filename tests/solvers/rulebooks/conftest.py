import asyncio

import pytest

from solvers import Rulebook


@pytest.fixture
def write(tmp_path):
    """Saves a rulebook, and the files beside it by name, with "_" for the dot."""

    def save(toml, **beside):
        for name, text in {"rules_toml": toml, **beside}.items():
            (tmp_path / name.replace("_", ".")).write_text(text)
        return tmp_path / "rules.toml"

    return save


@pytest.fixture
def decide(write):
    def run(toml, facts=None, *, beside=None, text=None, **options):
        rulebook = Rulebook.load(write(toml, **beside or {}))
        return asyncio.run(rulebook.decide(text, facts=facts, **options))

    return run
