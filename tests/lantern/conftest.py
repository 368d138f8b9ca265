"""Isolates Lantern's tests from the developer's configuration file and data directory."""

import os

import pytest


@pytest.fixture(autouse=True, scope="package")
def isolate_user_config(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LANTERN_CONFIG", os.devnull)
        patch.setenv("SYNAPSE_HOME", str(tmp_path_factory.mktemp("home")))
        yield
