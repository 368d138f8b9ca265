"""Prompts a model to formalize a problem, and parses its reply into a `ConstraintSet`.

A reply is normally a JSON object in one of three forms: a program in the solver's language ("source"), plain
equations ("equations"), or logic sentences ("facts"). The last two are compiled. The messages of
`ProgramRejectedError` are sent to the model as feedback.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal, get_args

from neuron_core.errors import UsageError
from solvers.backends import Backend, get_language_backend
from solvers.errors import ProgramRejectedError
from solvers.formalization import prompts
from solvers.formalization.equations import compile_equations
from solvers.formalization.logic import compile_logic
from solvers.formalization.model_call import Prompt, TextGenerator, is_small_model, request_reply
from solvers.problem_statement import OPTION_PATTERN, asks_for_integers, parse_options
from solvers.proof import ConstraintSet, DeclaredConstant

FormalizationForm = Literal["auto", "equations", "native"]

_MAX_DECODE_ATTEMPTS = 200
_QUANTITATIVE_PATTERN = re.compile(
    r"(?i)\d|\bhow (many|much|old|far|long|fast)\b|\b(number|integer|sum|total|cost)s?\b"
)


class ConstraintExtractor:
    """Translates a problem in natural language to a solver's program, with one model call."""

    def __init__(self, llm: TextGenerator, *, form: FormalizationForm = "auto") -> None:
        """Configure the extractor.

        Args:
            llm: A Synapse model, or any object with `async generate(prompt)`.
            form: The form to request: "native" for the solver's language, "equations" for plain equations or
                logic sentences, or "auto" to choose by the model's size and the problem. A reply in any form
                is accepted.

        Raises:
            UsageError: `llm` has no `generate` method, or `form` is unknown.
        """
        if not callable(getattr(llm, "generate", None)):
            raise UsageError(
                'llm must be the result of load_model("PROVIDER:NAME") or an object with async '
                f"generate(prompt), but its type is {type(llm).__name__}."
            )
        if form not in get_args(FormalizationForm):
            raise UsageError(f'form must be "auto", "equations" or "native", but is {form!r}.')
        self._llm = llm
        self._form = form

    async def extract(
        self,
        problem: str,
        language: str | Backend = "smtlib",
        *,
        previous_error: str | None = None,
        variant: int = 0,
        whole_numbers: bool | None = None,
    ) -> ConstraintSet:
        """Request a formalization of `problem`, and return it as a program.

        Args:
            problem: The problem, in natural language.
            language: The target language, or its backend.
            previous_error: Why the previous program failed, to include in the prompt.
            variant: Selects a different prompt hint and sampling seed, so that derivations are independent.
            whole_numbers: Whether the values that plain equations ask for are integers. If None, the reply or
                the problem decides.

        Raises:
            ProgramRejectedError: The reply contains no usable program.
            ModelError: The model call failed.
        """
        backend = get_language_backend(language)
        reply = await request_reply(
            self._llm, self._select_prompt(problem, backend, previous_error or "", variant)
        )
        if constraints := parse_json_reply(reply, problem, backend, whole_numbers):
            return constraints
        return _parse_text_reply(reply, backend, _requires_integers(whole_numbers, None, problem))

    def _select_prompt(self, problem: str, backend: Backend, feedback: str, variant: int) -> Prompt:
        is_small = is_small_model(self._llm)
        requires_simple_form = self._form == "equations" or (is_small and self._form == "auto")
        if requires_simple_form and backend.accepts_language("smtlib") and not _is_quantitative(problem):
            return prompts.build_logic_prompt(problem, feedback, variant)
        prefers_equations = is_small is not False and _is_quantitative(problem)
        if (
            not backend.write_equations
            or self._form == "native"
            or (self._form == "auto" and not prefers_equations)
        ):
            return prompts.build_program_prompt(problem, backend, feedback, variant)
        return prompts.build_equations_prompt(
            problem, feedback, variant, fallback_backend=None if requires_simple_form else backend
        )


def _is_quantitative(problem: str) -> bool:
    """Guess whether `problem` involves quantities. This affects only the choice of prompt."""
    if parse_options(problem):
        return bool(re.search(r"\d", OPTION_PATTERN.sub(r"\2", problem)))
    return bool(_QUANTITATIVE_PATTERN.search(problem))


def has_formalization(reply: str) -> bool:
    """Return whether `reply` contains a JSON object in one of the three forms."""
    return any(_iter_formalization_objects(reply))


def parse_json_reply(
    reply: str, problem: str, backend: Backend, whole_numbers: bool | None = None
) -> ConstraintSet | None:
    """Compile the last formalization object in `reply`.

    Args:
        reply: The model's reply, which may have other text around the JSON.
        problem: The problem that it formalizes.
        backend: The backend of the target language.
        whole_numbers: As for `ConstraintExtractor.extract`.

    Returns:
        The program, or None if `reply` contains no such object.

    Raises:
        ProgramRejectedError: The object has an invalid field, or does not compile.
    """
    fields = next(reversed(list(_iter_formalization_objects(reply))), None)
    if fields is None:
        return None
    if not fields.keys() & {"source", "equations"}:
        return compile_logic(
            problem, *(_get_field_lines(fields, key) for key in ("things", "facts", "answer"))
        )
    target_lines = _get_field_lines(fields, "find" if "find" in fields or "source" in fields else "answer")
    find = [name.strip() for line in target_lines for name in line.split(",") if name.strip()]
    language_name = re.sub(r"[\s_-]", "", str(fields.get("language") or backend.language).lower())
    if "source" not in fields or language_name == "equations":
        equations = _get_field_lines(fields, "source" if "source" in fields else "equations")
        requires_integers = _requires_integers(whole_numbers, fields.get("whole"), problem)
        constraints = _compile_nonblank_equations(
            equations, find or _get_field_lines(fields, "objective"), backend, requires_integers
        )
    else:
        constraints = ConstraintSet(
            language=backend.language if backend.accepts_language(language_name) else language_name,
            source="\n".join(_get_field_lines(fields, "source")),
            objective="\n".join(_get_field_lines(fields, "objective")).strip() or None,
            asked=tuple(find),
        )
    quote = fields.get("any_solution")
    declared = {
        "givens": _parse_constants(fields, "givens", "quote"),
        "assumptions": _parse_constants(fields, "assumptions", "reason"),
        "any_solution": _to_valid_text(quote) if isinstance(quote, str) else "",
    }
    return constraints.model_copy(update=declared)


def _requires_integers(argument: bool | None, declared: object, problem: str) -> bool:
    """Return the caller's `argument`, else the reply's `declared` value, else what `problem` asks for."""
    return next(
        setting for setting in (argument, declared, asks_for_integers(problem)) if isinstance(setting, bool)
    )


def _parse_constants(fields: dict[str, Any], key: str, source_key: str) -> tuple[DeclaredConstant, ...]:
    items = fields.get(key) or []
    if not isinstance(items, list) or not all(isinstance(item, dict) and "value" in item for item in items):
        raise ProgramRejectedError(f'"{key}" must be a list of {{"value", "{source_key}"}}.')
    return tuple(
        DeclaredConstant(
            value=_to_valid_text(item["value"]), source=_to_valid_text(item.get(source_key) or "")
        )
        for item in items
    )


def _to_valid_text(value: object) -> str:
    """Return `str(value)` with lone surrogates replaced, so that it can be encoded as UTF-8."""
    return str(value).encode(errors="replace").decode()


def _iter_formalization_objects(reply: str) -> Iterator[dict[str, Any]]:
    # Not strict, because models put unescaped line breaks in the string that contains a program.
    decoder = json.JSONDecoder(strict=False)
    position = 0
    for _ in range(_MAX_DECODE_ATTEMPTS):
        if (position := reply.find("{", position)) < 0:
            return
        try:
            fields, end = decoder.raw_decode(reply, position)
        except ValueError, RecursionError:
            fields, end = {}, 0
        if fields.keys() & {"source", "equations"} or fields.keys() >= {"facts", "answer"}:
            yield fields
            position = end
        else:
            position += 1


def _get_field_lines(fields: dict[str, Any], key: str) -> list[str]:
    value = fields.get(key) or []
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        raise ProgramRejectedError(f'"{key}" must be text.')
    return [line for item in items for line in _to_valid_text(item).splitlines()]


def _compile_nonblank_equations(
    equations: list[str], find: list[str], backend: Backend, requires_integers: bool
) -> ConstraintSet:
    nonblank_equations = [equation for equation in equations if equation.strip()]
    return compile_equations(nonblank_equations, find, backend, whole_numbers=requires_integers)


def _parse_text_reply(reply: str, backend: Backend, requires_integers: bool) -> ConstraintSet:
    """Parse a reply without JSON: a labelled code block, bare SMT-LIB, or equations and a "Find" line."""
    code_block = re.search(r"```([\w-]*)[ \t]*\n(.*?)```", reply, flags=re.DOTALL)
    label, text = (code_block[1].lower(), code_block[2].strip()) if code_block else ("", reply)
    if (backend.accepts_language(label) and not backend.example_query) or text.startswith(
        ("(declare-", "(set-logic")
    ):
        return ConstraintSet(language=backend.language, source=text)
    *equations, last_line = text.splitlines() or [""]
    if find_match := re.fullmatch(r"(?i)\s*find:?\s+(.+?)\.?\s*", last_line):
        return _compile_nonblank_equations(
            equations, re.split(r"\s*,\s*|\s+and\s+", find_match[1]), backend, requires_integers
        )
    raise ProgramRejectedError("The reply holds no valid JSON object of the form that was asked for.")
