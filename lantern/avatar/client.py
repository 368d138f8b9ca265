"""The HTTP client with which the speaker role sends captions and audio to the avatar's server.

The `lantern` command runs that server, and passes its port and token to its worker in an environment
variable. Requests are best effort: a connection error is never raised.
"""

import json
import os
from http.client import HTTPConnection, HTTPException
from typing import Any, NamedTuple

AVATAR_ENV_VAR = "LANTERN_AVATAR"


class AvatarClient(NamedTuple):
    """The loopback port and the bearer token of an avatar server. A `key` identifies one message."""

    port: int
    token: str

    @classmethod
    def from_environment(cls) -> AvatarClient | None:
        """Return the client that `LANTERN_AVATAR` describes, or None if there is no avatar."""
        port, _, token = os.environ.get(AVATAR_ENV_VAR, "").partition(":")
        return cls(int(port), token) if port.isdecimal() else None

    def export_to_environment(self) -> None:
        """Set `LANTERN_AVATAR`, so that child processes can call `from_environment`."""
        os.environ[AVATAR_ENV_VAR] = f"{self.port}:{self.token}"

    def show_caption(self, key: str, message: dict[str, Any], default_muted: bool) -> bool:
        """Display `message`, and return whether the avatar is muted, or `default_muted` on an error."""
        response = self._send_request(f"/speaker/caption/{key}", json.dumps(message).encode())
        return bool(response.get("muted", default_muted))

    def play_sound(self, key: str, wav: bytes) -> bool:
        """Offer the audio `wav` to the open pages, block while one plays it, and return whether one did."""
        return bool(self._send_request(f"/speaker/sound/{key}", wav).get("played"))

    def report_sound_failure(self, key: str, problem: str) -> None:
        """Display `problem` as the reason that the message `key` was not spoken."""
        self._send_request(f"/speaker/unheard/{key}", json.dumps({"problem": problem}).encode())

    def _send_request(self, path: str, body: bytes) -> dict[str, Any]:
        connection = HTTPConnection("127.0.0.1", self.port, timeout=75)
        try:
            connection.request("POST", path, body, {"Authorization": f"Bearer {self.token}"})
            return dict(json.load(connection.getresponse()))
        except OSError, HTTPException, ValueError:
            return {}
        finally:
            connection.close()
