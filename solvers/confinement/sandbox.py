"""Builds the command line that sandboxes a program: `ulimit` limits, and bubblewrap if it works here.

Bubblewrap runs the program in new Linux namespaces, without a network and with a read-only subset of the file
system.
"""

import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

_SYSTEM_PATHS = (
    *("/usr", "/bin", "/lib", "/lib32", "/lib64", "/nix/store"),
    *("/etc/alternatives", "/etc/ld.so.cache"),
)
# macOS ignores a limit on the address space, so there ConfinedProcess polls the resident memory instead.
HAS_ADDRESS_SPACE_LIMIT = sys.platform == "linux"
_MAX_FILE_BLOCKS = 262_144  # 128 MiB, in the 512-byte blocks that POSIX shells count


def build_sandbox_command(
    command: Sequence[str],
    *,
    working_directory: str | None,
    readable: Sequence[str],
    memory_mb: int,
    cpu_seconds: int | None,
) -> list[str]:
    """Return a command line that runs `command` in the sandbox.

    Args:
        command: The executable and its arguments.
        working_directory: The only directory that is writable under bubblewrap, or None.
        readable: The paths that are readable under bubblewrap, besides the system directories.
        memory_mb: The limit on the address space, in MiB.
        cpu_seconds: The CPU time limit, or None for no limit.
    """
    limits = ["-c 0", f"-f {_MAX_FILE_BLOCKS}"]
    if HAS_ADDRESS_SPACE_LIMIT:
        limits.append(f"-v {memory_mb * 1024}")
    if cpu_seconds:
        limits.append(f"-t {cpu_seconds}")
    # A shell sets the limits because preexec_fn is unsafe in a process with threads. If an inherited limit is
    # already lower, ulimit fails and that limit stays.
    script = "".join(f"ulimit {limit} 2>/dev/null; " for limit in limits) + 'exec "$@"'
    bwrap_arguments = []
    if bwrap := find_bubblewrap():
        bwrap_arguments = _build_bubblewrap_arguments(bwrap, readable)
        bwrap_arguments += (
            ["--bind", working_directory, working_directory, "--chdir", working_directory]
            if working_directory
            else ["--chdir", "/"]
        )
        bwrap_arguments += ["--remount-ro", "/", "--"]
    return ["/bin/sh", "-c", script, "synapse-solver", *bwrap_arguments, *command]


@functools.cache
def find_bubblewrap() -> str | None:
    """Return the path of `bwrap`, or None if it is missing or cannot run.

    It is tested once, because many containers have it installed but forbid the namespaces that it needs.
    """
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        return None
    try:
        probe = subprocess.run(
            [*_build_bubblewrap_arguments(bwrap, ()), "/bin/sh", "-c", ":"], capture_output=True, timeout=10
        )
    except OSError, subprocess.TimeoutExpired:
        return None
    return bwrap if probe.returncode == 0 else None


def _build_bubblewrap_arguments(bwrap: str, readable: Sequence[str]) -> list[str]:
    # With --as-pid-1, the kernel kills all the job's descendants when the job exits.
    arguments = [
        bwrap,
        "--unshare-all",
        "--as-pid-1",
        "--cap-drop",
        "ALL",
        "--dev",
        "/dev",
        "--proc",
        "/proc",
    ]
    mounted_paths: list[str] = []
    for path in (*_SYSTEM_PATHS, *sorted(map(os.path.abspath, readable))):
        if path != "/" and not any(Path(path).is_relative_to(mounted_path) for mounted_path in mounted_paths):
            arguments += ["--ro-bind-try", path, path]
            mounted_paths.append(path)
    return arguments
