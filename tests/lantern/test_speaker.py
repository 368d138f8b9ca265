"""Tests message delivery: speech synthesis, sanitizing, webhook retries and redelivery after a kill."""

import array
import json
import os
import shlex
import signal
import sys
import wave

import pytest

from lantern import WORKFLOW
from lantern.notifications.speech import SpeechError, synthesize_speech
from lantern.notifications.webhook import post_message
from lantern.speaker import compose_message
from tests.support.fleet import wait_until
from tests.support.lantern_commands import UNREACHABLE_THRESHOLDS, install_stub_programs
from tests.support.lantern_snapshots import GateDriver
from tests.support.programs import requires_program
from tests.support.scripted_model import ScriptedModel, make_error_reply


def measure_wav(path):
    """Return the duration in seconds and the peak sample of the WAV file at `path`."""
    with wave.open(str(path)) as file:
        samples = array.array("h", file.readframes(file.getnframes()))
        assert len(samples) == file.getnframes()
        return len(samples) / file.getframerate(), max(samples)


@requires_program("espeak-ng")
@pytest.mark.parametrize("command", [None, "espeak-ng --stdout", "espeak-ng -w {wav} {text}"])
def test_synthesized_wav_has_plausible_duration_and_volume(tmp_path, command):
    synthesize_speech("--version is using my memory.", tmp_path / "a.wav", command)
    seconds, peak = measure_wav(tmp_path / "a.wav")
    assert 1 < seconds < 5
    assert peak > 5000


def test_text_reaches_voice_command_as_one_sanitized_argument(tmp_path):
    script = "import json, sys; json.dump(sys.argv[2:], open(sys.argv[1], 'w'))"
    command = shlex.join([sys.executable, "-c", script, str(tmp_path / "seen"), "{text}"])
    with pytest.raises(SpeechError, match="made no WAV"):
        synthesize_speech("-w x; $(id) 'a b' {wav} [[h@'loU]]", tmp_path / "a.wav", command)
    assert json.loads((tmp_path / "seen").read_text()) == ["w x; $(id) 'a b' {wav} ((h@'loU))"]


def test_control_characters_in_names_and_model_text_are_dropped():
    report = (
        GateDriver(hold=0, host="web\x1b[2J")
        .run_tick(checks=[("a\x1b]0;b\x07", "no\r\nway")])
        .model_dump(mode="json")
    )
    for message in (
        compose_message(report),
        compose_message(report | {"text": "My \x1b[31mhealth\u202e check\nfails."}),
    ):
        assert "".join([message["text"], *message["details"]]).isprintable()


def test_webhook_retries_with_same_key_and_omits_url_from_errors():
    with ScriptedModel(
        [make_error_reply(503), "OK", make_error_reply(404)], path="/s3cret"
    ) as webhook_server:
        url = webhook_server.root.replace("//", "//me:pw@") + "/s3cret"
        assert post_message(url, {"text": "hot"}, "key-1") is None
        assert post_message(url, {"text": "hot"}, "key-2") == "status 404"
    headers = [
        {name.lower(): value for name, value in request.headers.items()}
        for request in webhook_server.received
    ]
    assert [request_headers["idempotency-key"] for request_headers in headers] == ["key-1", "key-1", "key-2"]
    assert headers[0]["authorization"] == "Basic bWU6cHc="


@requires_program("espeak-ng")
def test_speaker_killed_during_playback_does_not_repeat_message(fleet):
    env = {
        "PATH": install_stub_programs(fleet, afplay="echo played >> plays; sleep 60"),
        "SYNAPSE_LEASE_SECONDS": "1",
    }
    first_worker = fleet.start_worker("lantern", **env)
    # `voice` in the run's input must not be executed.
    tick = {"once": True, "thresholds": UNREACHABLE_THRESHOLDS | {"memory": 0}, "voice": "touch ran"}
    run_id = fleet.client.submit(WORKFLOW, tick)
    wait_until(lambda: fleet.read_lines("plays"))
    os.killpg(first_worker.pid, signal.SIGKILL)
    fleet.start_worker("lantern", **env)
    run = fleet.client.wait(run_id, timeout=90)
    assert (run.status, run.output["audio"]) == ("completed", "earlier")
    assert fleet.read_lines("plays") == ["played"]
    assert not (fleet.directory / "ran").exists()
