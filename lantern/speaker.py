"""The `signal_speaker` role: delivers a message to the history, console, avatar, webhook and audio.

The voice command and the webhook come from this machine's configuration, never from the run's input. Marker
files keep a redelivered step from repeating a delivery.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from lantern.alerts.gate import GateReport
from lantern.alerts.wording import list_omitted_causes, template
from lantern.avatar.client import AvatarClient
from lantern.config import load_config
from lantern.notifications import delivery_markers, history
from lantern.notifications.speech import SpeechError, play_wav, synthesize_speech
from lantern.notifications.webhook import post_message
from neuron_core import idempotency_key, to_single_line
from synapse_workers import role_state

# A `lantern` command sets this for its worker, because the command prints each message itself.
COMMAND_PRINTS_ENV_VAR = "LANTERN_PRINTS"
# An older message is displayed but not spoken, which bounds the audio backlog when many hosts fail.
_MAX_SPEECH_DELAY_SECONDS = 120
_STATE_RETENTION_SECONDS = 3600


def compose_message(payload: dict[str, Any]) -> dict[str, Any]:
    """Build the message from the notifier's output `payload`: a `GateReport`, plus `text` and `source`.

    If the notifier failed, `payload` has no `text`, and the template is used.
    """
    report = GateReport.model_validate(payload)
    phrasing = payload if payload.get("text") else template(payload)
    text = to_single_line(phrasing["text"], 1000)
    return {
        "text": report.prefix_machine_name(text),
        "details": list_omitted_causes(report.news, text),
        "source": phrasing.get("source", "model"),
        "machine": report.machine,
        "verdict": report.verdict,
        "decided_at": report.at,
        "news": payload["news"],
    }


def speak(payload: dict[str, Any]) -> dict[str, Any]:
    """Deliver the message in the notifier's output `payload`.

    Returns:
        The message with the result of `deliver_message`, or with `overtaken` if newer messages have
        superseded it. A superseded message is only added to the history.
    """
    report, message = GateReport.model_validate(payload), compose_message(payload)
    key, should_print = idempotency_key(), COMMAND_PRINTS_ENV_VAR not in os.environ
    if _check_superseded(report):
        history.record_message(key, message)
        return {**message, "overtaken": True}
    if should_print and delivery_markers.claim_marker(f"{key}.printed"):
        print("\n  ".join([message["text"], *message["details"]]), flush=True)
    delivery = deliver_message(key, message, mute=report.mute)
    if should_print and delivery["problems"]:
        print(*delivery["problems"], sep="\n", file=sys.stderr)
    return message | delivery


def deliver_message(key: str, message: dict[str, Any], *, mute: bool) -> dict[str, Any]:
    """Send `message` through each channel. None needs Redis, and a failure does not stop the others.

    Args:
        key: The message's idempotency key.
        message: A result of `compose_message`, or a watchdog message with the same keys.
        mute: Whether to skip the audio. The avatar's mute button overrides it.

    Returns:
        A dict with `problems`, a list of error texts, the `audio` result ("page", "system", "earlier",
        "muted", "late" or "failed") and, if one is configured, the `webhook` result ("sent" or "failed").
    """
    history.record_message(key, message)
    avatar = AvatarClient.from_environment()
    is_muted = avatar.show_caption(key, message, default_muted=mute) if avatar else mute
    config, delivery, problems = load_config(), {}, []
    if config.webhook:
        problem = _post_once(config.webhook, message, key)
        delivery["webhook"] = "failed" if problem else "sent"
        problems += [f"The webhook failed: {problem}."] if problem else []
    try:
        if is_muted or time.time() - message["decided_at"] > _MAX_SPEECH_DELAY_SECONDS:
            delivery["audio"] = "muted" if is_muted else "late"
        else:
            delivery["audio"] = _speak_once(message["text"], key, config.voice, avatar)
    except (SpeechError, OSError) as error:  # The alert may be about a full disk.
        delivery["audio"] = "failed"
        problems.append(f"Not spoken: {error}.")
        if avatar:
            avatar.report_sound_failure(key, problems[-1])
    return {**delivery, "problems": problems}


def _post_once(url: str, message: dict[str, Any], key: str) -> str | None:
    # Mark after posting (at least once): the receiver can deduplicate by `key`, but cannot detect a loss.
    problem = None if delivery_markers.has_marker(f"{key}.posted") else post_message(url, message, key)
    if problem is None:
        delivery_markers.claim_marker(f"{key}.posted")
    return problem


def _speak_once(text: str, key: str, voice: str | None, avatar: AvatarClient | None) -> str:
    if delivery_markers.has_marker(f"{key}.spoken"):
        return "earlier"
    with tempfile.TemporaryDirectory(prefix="lantern-") as directory:
        wav_path = Path(directory, "message.wav")
        synthesize_speech(text, wav_path, voice)
        # Mark before playing (at most once), so that a step killed during playback does not repeat it.
        if not delivery_markers.claim_marker(f"{key}.spoken"):
            return "earlier"
        if avatar and avatar.play_sound(key, wav_path.read_bytes()):
            return "page"
        play_wav(wav_path)
    return "system"


def _check_superseded(report: GateReport) -> bool:
    """Return whether every change in `report` was already announced by a newer report.

    A slow model can reorder messages. The time of `report` is recorded in the role's state for each change
    that is not superseded.
    """
    announced_at_by_alert = role_state()
    for alert_key in [
        alert_key
        for alert_key, announced_at in announced_at_by_alert.items()
        if abs(report.at - announced_at) > _STATE_RETENTION_SECONDS
    ]:
        del announced_at_by_alert[alert_key]
    alert_keys = [f"{report.machine} {change.key}" for change in report.news]
    current_keys = [
        alert_key for alert_key in alert_keys if announced_at_by_alert.get(alert_key, 0) <= report.at
    ]
    announced_at_by_alert.update(dict.fromkeys(current_keys, report.at))
    return not current_keys
