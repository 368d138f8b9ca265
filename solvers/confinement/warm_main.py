"""The main script of a process in a `WarmPool`: it imports one job module, and then serves requests.

Usage: warm_main.py MODULE [LIBRARY_DIRECTORY...]

The protocol is line-based. The process writes "ready" once. For each JSON request on stdin, it writes every
report that `MODULE.run_job(request)` yields as one line of JSON. It then writes "done", or "recycle" if it
has used too much memory to be reused.
"""

import importlib
import json
import os
import resource
import sys
import types

# Lazy, because `solvers` is importable only after main() has registered it.
lazy from solvers.errors import ProgramRejectedError

_RECYCLE_THRESHOLD_MB = 400


def _get_peak_memory_mb() -> float:
    if sys.platform == "linux":
        # On Linux, getrusage would report the peak of the parent that this process was forked from.
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(("VmHWM", "VmRSS"))) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main(module_name: str, *library_directories: str) -> None:
    """Serve requests until stdin closes.

    Args:
        module_name: The dotted name of the module that defines `run_job`.
        *library_directories: The directories to add to `sys.path`, which has no site-packages.
    """
    sys.path += library_directories
    # Register empty packages, so that their __init__ files do not run. Those import pydantic and other
    # modules that no job needs and that the sandbox cannot read.
    source_root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    for name in ("neuron_core", "solvers", "solvers.backends", module_name.rpartition(".")[0]):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [os.path.join(source_root, *name.split("."))]
    sys.set_int_max_str_digits(0)
    sys.setrecursionlimit(6000)
    # Keep the original stdout for reports and redirect descriptor 1 to stderr, so that a library's output
    # cannot be parsed as a report.
    report_stream = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    run_job = importlib.import_module(module_name).run_job
    report_stream.write("ready\n")
    for line in sys.stdin:
        report = failure = None
        try:
            for report in run_job(json.loads(line)):
                report_stream.write(json.dumps(report) + "\n")
        except ProgramRejectedError as rejection:
            failure = {"status": "error", "error": str(rejection)}
        except RecursionError:
            failure = {"status": "unknown", "error": "The program is nested too deeply to solve."}
        except MemoryError:
            failure = {"status": "unknown", "error": "The solver reached its memory limit."}
        except Exception as error:
            failure = {"status": "error", "error": f"{type(error).__name__}: {str(error).strip()[:500]}"}
        if failure and report is None:
            report_stream.write(json.dumps(failure) + "\n")
        report_stream.write("recycle\n" if _get_peak_memory_mb() > _RECYCLE_THRESHOLD_MB else "done\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
