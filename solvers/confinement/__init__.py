"""The sandbox for untrusted solver programs: subprocesses with resource limits, isolated by bubblewrap.

`run_confined` runs a program once. `warm_pool.WarmPool` reuses Python processes between jobs.
"""

from solvers.confinement.process import (
    ConfinedProcess,
    LimitExceededError,
    ProcessResult,
    find_program,
    run_confined,
)

__all__ = ["ConfinedProcess", "LimitExceededError", "ProcessResult", "find_program", "run_confined"]
