"""Synthesizes speech to a WAV file and plays it, using external programs that run without a shell."""

import shlex
import shutil
import struct
import subprocess
import wave
from pathlib import Path

_SYNTHESIS_TIMEOUT_SECONDS = 20
_VOICE_COMMANDS = (
    # With --stdout, espeak-ng writes incorrect lengths in the WAV header.
    ("espeak-ng", "--stdin", "-s", "160", "-w", "{wav}"),
    ("say", "--file-format=WAVE", "--data-format=LEI16@22050", "-o", "{wav}"),
    ("espeak", "--stdin", "-s", "160", "-w", "{wav}"),
)
_PLAYER_COMMANDS = (
    ("afplay",),
    ("pw-play",),
    ("paplay",),
    ("aplay", "-q"),
    ("play", "-q"),
    ("ffplay", "-nodisp", "-autoexit", "-loglevel", "quiet"),
)


class SpeechError(Exception):
    """Synthesis or playback failed. Its text is a clause that the speaker puts after "Not spoken: "."""


def parse_voice_command(command: str) -> list[str]:
    """Split the user's text-to-speech `command` into arguments.

    Raises:
        ValueError: If `command` is empty or malformed, or `{text}` could be executed as code.
    """
    words = shlex.split(command)
    if not words:
        raise ValueError("the command must name a program")
    for previous_word, word in zip(["", *words], words, strict=False):
        # Inside a longer argument or after `sh -c`, the text could be executed as part of a script.
        is_whole_argument = word == "{text}" or (word.startswith("--") and word.partition("=")[2] == "{text}")
        if "{text}" in word and (not is_whole_argument or previous_word in ("", "-c")):
            raise ValueError(
                "{text} must be an argument of its own. A script can read it from standard input"
            )
    return words


def synthesize_speech(text: str, wav_path: Path, command: str | None = None) -> None:
    """Write `text` as speech to `wav_path`.

    Args:
        text: The message. The program gets it as the argument `{text}`, or else on standard input.
        wav_path: The output file. The program writes to the argument `{wav}` or to standard output.
        command: The user's text-to-speech command. The default is the first installed `_VOICE_COMMANDS`.

    Raises:
        SpeechError: If there is no program, or it fails or produces no WAV data.
    """
    words = (
        parse_voice_command(command)
        if command
        else next((candidate for candidate in _VOICE_COMMANDS if shutil.which(candidate[0])), None)
    )
    if words is None:
        raise SpeechError("no text-to-speech program was found. Install espeak-ng, or set --voice")
    # A leading dash would be parsed as an option, and espeak and say interpret [[...]] as commands.
    text = text.replace("[", "(").replace("]", ")").lstrip("-@ ")
    arguments = [word.replace("{wav}", str(wav_path)).replace("{text}", text) for word in words]
    has_text_argument = any("{text}" in word for word in words)
    stdout_bytes = _run_program(
        arguments, b"" if has_text_argument else f"{text}\n".encode(), _SYNTHESIS_TIMEOUT_SECONDS
    )
    wav_bytes = wav_path.read_bytes() if wav_path.exists() else stdout_bytes
    data_offset = wav_bytes.find(b"data", 12) + 8
    if wav_bytes[8:12] != b"WAVE" or not 12 < data_offset < len(wav_bytes):
        raise SpeechError(f"{words[0]} made no WAV file. It should write one to {{wav}} or standard output")
    # A program that writes to a pipe cannot seek back to set the RIFF and data chunk sizes.
    repaired_wav = bytearray(wav_bytes)
    if not 0 < struct.unpack_from("<I", wav_bytes, data_offset - 4)[0] <= len(wav_bytes) - data_offset:
        struct.pack_into("<I", repaired_wav, 4, len(wav_bytes) - 8)
        struct.pack_into("<I", repaired_wav, data_offset - 4, len(wav_bytes) - data_offset)
    wav_path.write_bytes(repaired_wav)


def play_wav(wav_path: Path) -> None:
    """Play `wav_path` with the first installed player that succeeds.

    Raises:
        SpeechError: If no player is installed, or all fail.
    """
    problem = "no audio player was found. Install pipewire, pulseaudio-utils, alsa-utils or sox"
    for player in _PLAYER_COMMANDS:
        if shutil.which(player[0]):
            try:
                _run_program([*player, str(wav_path)], b"", _estimate_duration_seconds(wav_path) + 5)
            except SpeechError as error:
                problem = f"no audio device answered ({error}). If there is none, use --mute"
            else:
                return
    raise SpeechError(problem)


def _estimate_duration_seconds(wav_path: Path) -> float:
    try:
        with wave.open(str(wav_path)) as sound:
            return min(sound.getnframes() / sound.getframerate(), 60)
    except wave.Error, EOFError:  # The player may support a format that `wave` does not.
        return 30


def _run_program(arguments: list[str], stdin_bytes: bytes, timeout_seconds: float) -> bytes:
    program = arguments[0]
    try:
        result = subprocess.run(
            arguments, input=stdin_bytes, capture_output=True, timeout=timeout_seconds, check=False
        )
    except OSError as error:
        raise SpeechError(f"cannot run {program}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise SpeechError(f"{program} did not finish in {timeout_seconds:.0f} s") from None
    if result.returncode:
        raise SpeechError(f"{program} ended with status {result.returncode}")
    return result.stdout
