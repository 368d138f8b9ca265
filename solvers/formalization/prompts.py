"""The prompts of the neuro-symbolic agent, with their few-shot examples and reply schemas.

No derivation's prompt contains another derivation's result, which keeps them independent. The published
evaluation figures depend on this exact text.

The builders share two parameters. `feedback` is why the previous attempt failed, or "". `variant` numbers the
request, and selects a hint when there is no feedback.
"""

import json
from typing import Any

from solvers.backends import Backend
from solvers.formalization.model_call import Prompt

_NO_PRECOMPUTATION_INSTRUCTION = (
    "Use the problem's own numbers, and leave every calculation to the solver: a program that only states "
    "an answer is refused."
)
_DECLARATION_INSTRUCTION = (
    'Add "givens", a list of {"value", "quote"} with the problem\'s own words for each of its numbers that '
    'you use, and "assumptions", a list of {"value", "reason"} for every other constant. Only if the problem '
    'asks for any one of several solutions, quote those words as "any_solution".'
)
# Each variant gets a different hint, so that a further derivation does not repeat the first.
_VARIANT_HINTS = (
    "",
    "Name every quantity that the problem gives before you relate them.",
    "Start from what is asked, and work back to what is given.",
    "Go through the problem one sentence at a time.",
)

_EQUATION_INSTRUCTION = (
    "Translate the problem into equations, as JSON. Use every number that matters, without units. "
    'Do not calculate: a solver does that. "answer" is what the question asks for.'
)
_EQUATION_EXAMPLES = (
    (
        "A van carries fourteen crates of 25 lemons. 30 lemons spoil, and the rest sell for $2 each. "
        "How much money do they bring in?",
        ["lemons = 14 * 25", "sold = lemons - 30", "price = 2"],
        ["sold * price"],
    ),
    ("Find p and q if their sum is 31 and p is 5 more than q.", ["p + q = 31", "p = q + 5"], ["p", "q"]),
    (
        "Omar read three times as many pages as Ines, and Pia read 7 fewer than Omar. "
        "How many did they read in all if Ines read 18?",
        ["ines = 18", "omar = 3 * ines", "pia = omar - 7"],
        ["ines + omar + pia"],
    ),
    (
        "A rope is 9 m shorter than four times a pole. The rope is 43 m long. How long is the pole?",
        ["rope = 43", "rope = 4 * pole - 9"],
        ["pole"],
    ),
    (
        "A pen costs twice as much as a pad, and a bag costs $6 more than a pad. Together they cost $38. "
        "Find the price of the pen.",
        ["pen = 2 * pad", "bag = pad + 6", "pen + pad + bag = 38"],
        ["pen"],
    ),
    (
        "A pump moves 40 litres a minute. How long does it take to fill 75% of a 960 litre tank?",
        ["rate = 40", "tank = 960", "water = tank * 75 / 100"],
        ["water / rate"],
    ),
)
# Not every server enforces these patterns, so the equation compiler validates the reply too.
_OPERAND_PATTERN = "-?[(]{0,2}-?([a-z][a-z0-9_]{0,40}|[0-9]{1,20}([.][0-9]{1,12})?)[)]{0,2}"
_EXPRESSION_PATTERN = f"{_OPERAND_PATTERN}( [-+*/^] {_OPERAND_PATTERN})*"

_LOGIC_INSTRUCTION = (
    'Copy the problem as JSON. Deduce nothing: a solver does that. "facts" is every one of its facts, in '
    'order, "things" is what it speaks of, and "answer" is what it asks.'
)
_EXAMPLE_FACTS = [
    *("Otters are playful", "Each otter is a swimmer", "Every swimmer is not dry", "Swimmers are animals"),
    *("Every cat is dry", "Animals are not stones", "Each stone is hard", "Pip is an otter"),
]
_LOGIC_EXAMPLES = (
    (
        "Three jars stand in a row: a tea jar, a rice jar and a salt jar. The salt jar is to the left of "
        "the tea jar. The rice jar is the rightmost. Which jar is the second from the left?",
        ["tea jar", "rice jar", "salt jar"],
        ["The salt jar is to the left of the tea jar", "The rice jar is the rightmost"],
        ["Which is the second from the left"],
    ),
    (
        f"{'. '.join(_EXAMPLE_FACTS)}.\nIs this statement true or false? Pip is not dry.\n1. True\n2. False",
        ["Pip"],
        _EXAMPLE_FACTS,
        ["Pip is not dry"],
    ),
    (
        "The bus is late whenever the road is icy. The bus is not late. Is the road icy?",
        ["bus", "road"],
        ["If the road is icy then the bus is late", "The bus is not late"],
        ["The road is icy"],
    ),
    (
        "Kai, Lu and Noor ran a race. Noor beat Lu, and Kai came second.\n"
        "1. Kai finished last\n2. Lu finished last\n3. Noor finished last",
        ["Kai", "Lu", "Noor"],
        ["Noor finished before Lu", "Kai finished second"],
        ["Who finished last"],
    ),
)
_SENTENCE_PATTERN = "[A-Za-z][A-Za-z0-9 ,-]{0,120}"


def _build_list_object_schema(**fields: tuple[str, int, int]) -> dict[str, Any]:
    """Return the schema of an object of string arrays, each given as (pattern, minItems, maxItems)."""
    properties = {
        name: {
            "type": "array",
            "minItems": min_items,
            "maxItems": max_items,
            "items": {"type": "string", "pattern": f"^({pattern})$"},
        }
        for name, (pattern, min_items, max_items) in fields.items()
    }
    return {"type": "object", "properties": properties, "required": [*fields], "additionalProperties": False}


_EQUATION_SCHEMA = _build_list_object_schema(
    equations=(f"{_EXPRESSION_PATTERN} (=|<|>|<=|>=) {_EXPRESSION_PATTERN}", 1, 16),
    answer=(_EXPRESSION_PATTERN, 1, 6),
)
_LOGIC_SCHEMA = _build_list_object_schema(
    facts=(_SENTENCE_PATTERN, 1, 30), things=(_SENTENCE_PATTERN, 1, 9), answer=(_SENTENCE_PATTERN, 1, 9)
)

_REASONING_EXAMPLES = (
    (
        "A tray holds 6 rows of 9 buns. 14 are sold. How many are left?",
        "The tray holds 6 * 9 = 54 buns.\nAfter the sale, 54 - 14 = 40 buns are left.\nThe answer is 40.",
    ),
    (
        "Find a and b if a = 2b and a + b = 39.",
        "Put a = 2b into the sum: 2b + b = 39.\n3b = 39, so b = 13.\na = 2 * 13 = 26.\n"
        "The answer is a = 26 and b = 13.",
    ),
)


def build_program_prompt(problem: str, backend: Backend, feedback: str, variant: int) -> Prompt:
    """Return the prompt that requests `problem` as a program in the language of `backend`."""
    schema = {
        "type": "object",
        "properties": {
            "language": {"type": "string", "enum": [backend.language]},
            "source": {"type": "string"},
            "objective": {"type": ["string", "null"]},
            "find": {"type": "array", "items": {"type": "string"}},
            "givens": _build_constants_schema("quote"),
            "assumptions": _build_constants_schema("reason"),
            "any_solution": {"type": ["string", "null"]},
        },
        "required": ["language", "source", "objective", "find", "givens", "assumptions", "any_solution"],
        "additionalProperties": False,
    }
    instruction = "Translate the problem into constraints for a solver. Reply only with "
    instruction += f"{_describe_program_format(backend)} "
    instruction += f"{_DECLARATION_INSTRUCTION} {_NO_PRECOMPUTATION_INSTRUCTION}"
    return Prompt(instruction, _format_question(problem, feedback, variant), (), schema, variant)


def _build_constants_schema(source_key: str) -> dict[str, Any]:
    properties = {"value": {"type": "string"}, source_key: {"type": "string"}}
    item = {"type": "object", "properties": properties, "required": [*properties]}
    return {"type": "array", "items": {**item, "additionalProperties": False}}


def build_equations_prompt(
    problem: str, feedback: str, variant: int, *, fallback_backend: Backend | None = None
) -> Prompt:
    """Return the prompt that requests `problem` as plain equations.

    If `fallback_backend` is given, the model may write that backend's language instead, so the reply has no
    schema.
    """
    instruction = _EQUATION_INSTRUCTION
    if fallback_backend:
        instruction += (
            ' Add "whole": true if what is asked must be whole numbers. If equations cannot express the '
            f"problem, reply instead with {_describe_program_format(fallback_backend)} "
            f"{_DECLARATION_INSTRUCTION}"
        )
    examples = tuple(
        (question, json.dumps({"equations": equations, "answer": answer}))
        for question, equations, answer in _EQUATION_EXAMPLES
    )
    schema = None if fallback_backend else _EQUATION_SCHEMA
    return Prompt(instruction, _format_question(problem, feedback, variant), examples, schema, variant)


def build_logic_prompt(problem: str, feedback: str, variant: int) -> Prompt:
    """Return the prompt that requests `problem` as sentences about an ordering, or as if-then facts."""
    examples = tuple(
        (question, json.dumps({"facts": facts, "things": things, "answer": answer}))
        for question, things, facts, answer in _LOGIC_EXAMPLES
    )
    return Prompt(
        _LOGIC_INSTRUCTION, _format_question(problem, feedback, variant), examples, _LOGIC_SCHEMA, variant
    )


def build_reasoning_prompt(problem: str, variant: int = 0) -> Prompt:
    """Return the prompt that requests a step-by-step solution of `problem`, ending in "The answer is"."""
    instruction = (
        'Solve the problem step by step. End with a line that starts "The answer is", and add only the '
        'value, each name with its value, "yes", "no", "impossible" or "undetermined".'
    )
    return Prompt(instruction, _format_question(problem, "", variant), _REASONING_EXAMPLES, None, variant)


def build_wording_prompt(problem: str, values: str, feedback: str, variant: int) -> Prompt:
    """Return the prompt that requests one sentence that states the solver's `values` for `problem`."""
    question = f"Problem: {problem}\nThe solver's values: {values}"
    if feedback:
        question += f"\nYour last answer was refused: {feedback}"
    instruction = (
        "A solver has solved the problem. State its answer in one short sentence, giving each value "
        "exactly and with its name. Add nothing else."
    )
    return Prompt(instruction, question, variant=variant)


def _describe_program_format(backend: Backend) -> str:
    language = backend.language
    return (
        f'the JSON object {{"language": "{language}", "source": "...", "objective": ..., "find": [...]}}. '
        f'"find" lists the names of the unknowns that the problem asks for. "source" is '
        f"{backend.guide or f'a program in {language}.'}"
    )


def _format_question(problem: str, feedback: str, variant: int) -> str:
    note = (
        f"An earlier attempt was refused. {feedback}"
        if feedback
        else _VARIANT_HINTS[variant % len(_VARIANT_HINTS)]
    )
    return f"{problem}\n\n{note}" if note else problem
