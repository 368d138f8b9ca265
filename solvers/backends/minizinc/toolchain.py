"""Runs the `minizinc` executable in the sandbox.

Each search takes two runs. The first compiles the model to FlatZinc, whose domains `flatzinc.py` then clamps.
The second solves the clamped FlatZinc and prints the solution as JSON.
"""

import functools
import json
import re
import shlex
import time
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

lazy import minizinc

from solvers.backends.minizinc.bounds_check import build_bounds_query
from solvers.backends.minizinc.flatzinc import BoundedFlatZinc, apply_search_limits
from solvers.backends.z3 import Z3Backend
from solvers.confinement import LimitExceededError, ProcessResult, run_confined
from solvers.errors import ProgramRejectedError
from solvers.proof import ConstraintSet

_MAX_FLATZINC_BYTES = 64_000_000
# The space in the name prevents a model from including the file: parser.py allows no space in an include.
_MODEL_FILENAME = "the model.mzn"
_COMPILE_OPTIONS = ("--compile", "--output-fzn-to-stdout", "--no-output-ozn")
_JSON_OUTPUT_OPTIONS = ("--json-stream", "--output-mode", "json", "--output-objective")
_MESSAGE_PATTERN = re.compile(r'^\{"type".*', re.MULTILINE)
_CONTRADICTION = "constraint bool_eq(false,true);"


@dataclass(frozen=True)
class SearchResult:
    """The outcome of one search.

    Attributes:
        solution: The values in MiniZinc's JSON format, or None if there is no solution.
        is_complete: Whether the search proved, within the search limits, that `solution` is optimal or that
            none exists.
        flatzinc: The compiled model.
        has_division_by_zero: Whether the compiler warned of a division by zero.
    """

    solution: dict[str, Any] | None
    is_complete: bool
    flatzinc: BoundedFlatZinc
    has_division_by_zero: bool


@dataclass(frozen=True)
class InstalledSolver:
    """A FlatZinc solver that MiniZinc knows.

    Attributes:
        id: Its MiniZinc id, such as "org.gecode.gecode".
        library: Its library of constraint definitions (`mznlib`).
        command: The command that solves a FlatZinc file, whose name is appended to it.
    """

    id: str
    library: str
    command: tuple[str, ...]

    @property
    def is_gecode(self) -> bool:
        """Whether this is Gecode, which needs the definitions in gecode_gaps.mzn and gecode_sets.mzn."""
        return self.id == "org.gecode.gecode"


@functools.cache
def find_solver(executable: str, name: str) -> InstalledSolver:
    """Return the solver whose name or tag is `name`, blocking while `executable` lists its solvers.

    Raises:
        ProgramRejectedError: `executable` does not work, or has no such solver.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # The first attribute access runs the lazy import, which warns if minizinc is not on PATH.
        driver_class = minizinc.Driver
    try:
        solvers = driver_class(Path(executable)).available_solvers()
    except (minizinc.error.ConfigurationError, minizinc.MiniZincError) as error:
        raise ProgramRejectedError(f"{executable} cannot be used: {error}") from None
    if not solvers.get(name):
        known_names = ", ".join(
            sorted({config.id.split(".")[-1] for configs in solvers.values() for config in configs})
        )
        raise ProgramRejectedError(
            f'MiniZinc has no solver "{name}". Install it, or choose one of: {known_names}.'
        )
    solver = solvers[name][0]
    # Running the solver through minizinc always works, but takes about 0.1 s longer.
    can_run_directly = isinstance(solver.executable, str) and Path(solver.executable).is_absolute()
    command = (str(solver.executable),) if can_run_directly else (executable, "--solver", solver.id)
    return InstalledSolver(solver.id, solver.mznlib, command)


@dataclass(frozen=True)
class Toolchain:
    """The programs and the time budget for all the searches of one solve.

    Attributes:
        executable: The path of `minizinc`.
        solver: The solver to use.
        deadline: The `time.monotonic()` value by which every search must end.
    """

    executable: str
    solver: InstalledSolver
    deadline: float

    async def solve_model(self, model: str) -> SearchResult:
        """Compile and solve the MiniZinc source `model`.

        Raises:
            ProgramRejectedError: The model is invalid, or the solver failed.
            LimitExceededError: The compiler or the solver stopped without a verdict.
        """
        files = {_MODEL_FILENAME: model}
        if self.solver.is_gecode:
            # nosets.mzn defines the comparison of sets itself, so gecode_sets.mzn would conflict with it.
            for name in ["gecode_gaps.mzn", *([] if '"nosets.mzn"' in model else ["gecode_sets.mzn"])]:
                files[f"the {name}"] = Path(__file__).with_name(name).read_text(encoding="utf-8")
        options = ["--solver", "./relay.msc", *_JSON_OUTPUT_OPTIONS, *files]
        files["relay.msc"] = self._build_relay_config()
        compile_result = await self._run_minizinc([*_COMPILE_OPTIONS, *options], files)
        has_division_by_zero = any(
            "by zero" in message.get("message", "") for message in _parse_messages(compile_result, model)
        )
        bounded = apply_search_limits(_extract_flatzinc(compile_result))
        if _CONTRADICTION in bounded.text.split("\n"):
            return SearchResult(None, True, replace(bounded, narrowed_variables={}), has_division_by_zero)
        search_result = await self._run_minizinc(options, {**files, "bounded.fzn": bounded.text})
        return SearchResult(*_parse_search_output(search_result, model), bounded, has_division_by_zero)

    async def is_exhaustive(self, result: SearchResult) -> bool:
        """Return whether `result` is complete for all numbers, not only within the search limits."""
        if not result.is_complete or not result.flatzinc.narrowed_variables:
            return result.is_complete
        return await self.is_unsatisfiable(
            build_bounds_query(result.flatzinc, (result.solution or {}).get("_objective"))
        )

    async def is_unsatisfiable(self, smtlib: str, time_fraction: float = 1) -> bool:
        """Return whether Z3 refutes the script `smtlib` within `time_fraction` of the remaining time."""
        constraints = ConstraintSet(language="smtlib", source=smtlib)
        return (
            await Z3Backend().solve(constraints, self._get_remaining_seconds() * time_fraction)
        ).status == "unsat"

    def _build_relay_config(self) -> str:
        """Return a solver configuration that solves bounded.fzn instead of MiniZinc's own FlatZinc.

        MiniZinc then prints the solution in terms of the model's variables. Its own option for that,
        `--ozn-file`, fails on optional values and corrupts JSON output in version 2.6.
        """
        return json.dumps(
            {
                "id": "synapse.relay",
                "name": "Relay",
                "version": "1",
                "executable": ["/bin/sh", "-c", f"exec {shlex.join(self.solver.command)} bounded.fzn"],
                # Debian's Gecode library is older than its MiniZinc and breaks globals.mzn, so the standard
                # library is used.
                "mznlib": "-Gstd" if self.solver.is_gecode else self.solver.library,
            }
        )

    async def _run_minizinc(self, arguments: list[str], files: dict[str, str]) -> ProcessResult:
        return await run_confined(
            [self.executable, *arguments],
            timeout_seconds=self._get_remaining_seconds(),
            files=files,
            readable=[str(Path(self.executable).parent.parent)],
            output_bytes=_MAX_FLATZINC_BYTES,
        )

    def _get_remaining_seconds(self) -> float:
        return max(self.deadline - time.monotonic(), 0.001)


def _extract_flatzinc(compile_result: ProcessResult) -> str:
    if compile_result.returncode or not re.search("^solve ", compile_result.stdout, re.MULTILINE):
        raise LimitExceededError(f"MiniZinc stopped while compiling: {compile_result.stderr.strip()[:300]}")
    return _MESSAGE_PATTERN.sub("", compile_result.stdout)


def _parse_search_output(process_result: ProcessResult, model: str) -> tuple[dict[str, Any] | None, bool]:
    """Return the last solution, or None if there is none, and whether the search was complete."""
    # The text of this error depends on the version of Gecode.
    if re.search("invalid integer literal|out of limits|is out of range", process_result.stderr):
        raise LimitExceededError("A number is too large for the solver. Use the z3 backend.")
    if "bad_alloc" in process_result.stderr or "memory exhausted" in process_result.stderr:
        raise LimitExceededError("The solver ran out of memory.")
    messages = _parse_messages(process_result, model)
    solutions = [message["output"] for message in messages if message["type"] == "solution"]
    status = next((message["status"] for message in messages if message["type"] == "status"), None)
    if process_result.returncode or status == "ERROR":
        raise ProgramRejectedError(f"The solver failed: {process_result.stderr.strip()[-300:]}")
    if solutions:
        return solutions[-1].get("json", {}), status == "OPTIMAL_SOLUTION"
    if status != "UNSATISFIABLE":
        raise LimitExceededError(f"The solver stopped without a verdict: {str(status).lower()}.")
    return None, True


def _parse_messages(process_result: ProcessResult, model: str) -> list[dict[str, Any]]:
    """Return MiniZinc's JSON messages. Raises `ProgramRejectedError` if one of them is an error."""
    try:
        messages = [
            json.loads(line, strict=False) for line in _MESSAGE_PATTERN.findall(process_result.stdout)
        ]
    except ValueError:
        raise ProgramRejectedError(
            f"MiniZinc's output cannot be read: {process_result.stdout[:200]}"
        ) from None
    error = next((message for message in messages if message["type"] == "error"), None)
    if error is None:
        return messages
    error_type = error.get("what", "error")
    text = f"{error_type}: {error.get('message', '').strip().removeprefix(f'{error_type}, ')[:500]}"
    locations = [
        error.get("location", {}),
        *(frame["location"] for frame in reversed(error.get("stack", []))),
    ]
    line = next(
        (
            location["firstLine"]
            for location in locations
            if str(location.get("filename")).endswith(_MODEL_FILENAME)
        ),
        0,
    )
    raise ProgramRejectedError(f"Line {line}: {text}" if line else f"MiniZinc {text}")
