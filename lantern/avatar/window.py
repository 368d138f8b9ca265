"""Opens the avatar's page in a Chromium-based browser's app mode, or else in the default browser."""

import os
import shutil
import subprocess
import sys
import threading
import webbrowser
from collections.abc import Callable

_APP_BROWSERS = (
    "chromium",
    "chromium-browser",
    "google-chrome",
    "google-chrome-stable",
    "microsoft-edge",
    "brave-browser",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
    "/Applications/Chromium.app/Contents/MacOS/Chromium",
    "/Applications/Microsoft Edge.app/Contents/MacOS/Microsoft Edge",
    "/Applications/Brave Browser.app/Contents/MacOS/Brave Browser",
)


def open_window(url: str, is_already_open: Callable[[], bool]) -> None:
    """Open `url` on a background thread, unless there is no display or `is_already_open()` is true."""
    # Without a display, `webbrowser` would start a text browser in this terminal.
    if sys.platform == "darwin" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
        threading.Thread(target=_launch_browser, args=(url, is_already_open), daemon=True).start()


def _launch_browser(url: str, is_already_open: Callable[[], bool]) -> None:
    if is_already_open():
        return
    devnull = subprocess.DEVNULL
    for browser in filter(None, map(shutil.which, _APP_BROWSERS)):
        command = [browser, f"--app={url}", "--window-size=380,720"]
        # A new session keeps Ctrl-C from closing the process, which may become the user's main browser.
        process = subprocess.Popen(
            command, stdin=devnull, stdout=devnull, stderr=devnull, start_new_session=True
        )
        try:
            if process.wait(5) == 0:
                return
        except subprocess.TimeoutExpired:
            process.wait()
            return
    webbrowser.open(url)
