"""Tests the precedence of Lantern's settings and the errors for invalid flags and files."""

import pytest

from lantern.cli.commands import lantern
from lantern.config import load_config
from neuron_core import UsageError

CONFIG_TOML = """
hold = "2 min"
mounts = ["/", "/srv"]
checks = [{ url = "http://localhost:8080/up" }, { port = 5432 }, { process = "nginx" }]
webhook = "https://chat.example/hook/s3cret"
voice = "piper --output_file {wav}"

[thresholds]
memory = "90%"
cpu = 95
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_file_per_threshold(tmp_path, encoding):
    file = tmp_path / "lantern.toml"
    file.write_text(CONFIG_TOML, encoding, newline="\r\n")
    config = load_config(file, thresholds={"cpu": "50"}, hold="0s", every=None)
    assert config.thresholds.model_dump() == {"memory": 90, "cpu": 50, "disk": 85, "load": 2}
    assert (config.hold, config.every, config.mounts) == (0, 15, ("/", "/srv"))
    assert [check.name for check in config.checks][1:] == ["port localhost:5432", "process nginx"]


def test_voice_and_webhook_are_excluded_from_run_input(tmp_path):
    (tmp_path / "lantern.toml").write_text(CONFIG_TOML)
    assert set(load_config(tmp_path / "lantern.toml").to_run_input()) == {
        "hold",
        "mounts",
        "checks",
        "thresholds",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--threshold", "memory"], "write NAME=LEVEL"),
        (["--threshold", "ram=70"], "--threshold: ram: no such name. Use one of: memory, cpu, disk, load"),
        (["--threshold", "memory=lots"], "--threshold: memory: the value must be a number"),
        (["--threshold", "memory=nan"], "finite"),
        (["--threshold", "memory=-1"], "greater than or equal to 0"),
        (["--every", "0s"], "--every: '0s' is not a duration"),
        (["--every", ""], "--every: '' is not a duration"),
        (["--hold", "soon"], "--hold: 'soon' is not a duration"),
        (["--hold", "0 bananas"], "is not a duration"),
        (["--check-port", "99999"], "--check-port: the value must be PORT or HOST:PORT"),
        (["--check-url", "file:///etc/hosts"], "--check-url: the URL must have the form"),
        (["--check-url", "http://me:s3cret@localhost/"], "must not contain a user or password"),
        (["--webhook", "chat.example/s3cret"], "--webhook: the URL must have the form"),
        (["--voice", "sh -c 'say {text}'"], "{text} must be an argument of its own"),
        (["--config", "missing.toml"], "missing.toml"),
        (["--once", "--avatar"], "cannot be used with --once"),
        (["--hold", "5s", "agent"], 'Options go after "agent"'),
        (["agent"], "Set SYNAPSE_REDIS_URL"),
        (["snooze", "a while"], "Write 30m, 2h or off"),
    ],
)
def test_invalid_flag_error_names_flag_and_hides_secrets(arguments, message):
    with pytest.raises(UsageError) as raised:
        lantern.main(arguments, standalone_mode=False)
    assert message in str(raised.value)
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hold = 60s", "line 1"),
        ("hold =\xa060", "line 1.*no-break space"),
        ("treshold = 1", "treshold: no such name. Use one of: thresholds"),
        ('mounts = "/"', "mounts: the value must be a list"),
        ("[thresholds]\nmemory = true", "thresholds.memory: the value must be a number"),
        (
            'checks = [{ port = 1 }, { url = "http://a/", port = 2 }]',
            "checks.2: a check must have exactly one of",
        ),
    ],
)
def test_invalid_file_error_names_location(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(UsageError, match=f"bad.toml.*{message}"):
        load_config(tmp_path / "bad.toml")
