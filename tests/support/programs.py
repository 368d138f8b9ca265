"""Skips tests whose system program is not installed, with the command that installs it."""

import shutil

import pytest

# The apt and Homebrew packages of each program.
PACKAGES = {
    "redis-server": ("redis-server", "redis"),
    "swipl": ("swi-prolog-nox", "swi-prolog"),
    "minizinc": ("minizinc", "minizinc"),
    "bwrap": ("bubblewrap", None),
    "espeak-ng": ("espeak-ng", "espeak-ng"),
    "chromium": ("chromium", "--cask chromium"),
    "git": ("git", "git"),
    "kubectl": ("kubectl", "kubernetes-cli"),
    "openssl": ("openssl", "openssl"),
}


def _format_install_hint(program):
    apt_package, brew_package = PACKAGES[program]
    return f"{program} is missing: apt-get install {apt_package}" + (
        f", or brew install {brew_package}" if brew_package else ""
    )


def requires_program(program):
    """Return a pytest mark that skips a test unless `program` is on the PATH."""
    return pytest.mark.skipif(shutil.which(program) is None, reason=_format_install_hint(program))


def find_program_or_skip(program):
    """Return the path of `program`, or skip the current test."""
    return shutil.which(program) or pytest.skip(_format_install_hint(program))
