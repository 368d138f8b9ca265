"""The few-shot prompts and reply schemas for fact extraction.

Each prompt ends with its variable part, so that a server can cache the prefix.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from solvers.errors import ProgramRejectedError
from solvers.extraction.facts import Fact, Schema
from solvers.formalization.model_call import Prompt, TextGenerator, request_reply

NOT_STATED = "not stated"
_MAX_OPTIONS_IN_PROMPT = 12
_MAX_OPTIONS_IN_SCHEMA = 200

_COPY_INSTRUCTIONS = (
    "Copy each field from the text, with numbers and dates as they are written. A list has every item, in "
    "order. Write null for what the text does not state. Reply in JSON."
)
_COPY_EXAMPLE = (
    "Fields:\nguest (text): Who is staying?\ndeposit (number): What deposit was paid?\n"
    "arrival (date): When do they arrive?\n"
    "rooms (list of {beds (number), price (number)}): Which rooms are booked?\n\n"
    "Text: Ines Duarte arrives on 4 May 2025. She booked a room with 2 beds at $90 "
    "and another with 3 beds at $125.",
    {
        "guest": "Ines Duarte",
        "deposit": None,
        "arrival": "4 May 2025",
        "rooms": [{"beds": 2, "price": 90}, {"beds": 3, "price": 125}],
    },
)

_ANSWER_INSTRUCTIONS = (
    f'Answer the question from the text alone. If the text does not tell, answer "{NOT_STATED}". '
    "Reply in JSON."
)
_QUOTE_INSTRUCTIONS = (
    "Copy the sentence of the text that answers the question, then answer it. If none does, copy nothing "
    f'and answer "{NOT_STATED}". Reply in JSON.'
)
# Each example has the text, the question, the sentence that answers it, and the answer.
_ANSWER_EXAMPLES = (
    ("I moved in May. I rent the flat.", "Do you own your home?", "I rent the flat.", "no"),
    ("My dog saw the vet last week.", "Is your dog insured?", "", NOT_STATED),
    (
        "It came on Monday. The screen was cracked.",
        "Did it arrive damaged?",
        "The screen was cracked.",
        "yes",
    ),
    ("I am not a nurse. I work nights.", "Are you a union member?", "", NOT_STATED),
    (
        "I sell cakes. I never registered the shop.",
        "Is the shop registered?",
        "I never registered the shop.",
        "no",
    ),
    ("I turned 70 last week.", "Are you over 65?", "I turned 70 last week.", "yes"),
    ("The bill was $40. I paid $15 of it.", "How much did you pay?", "I paid $15 of it.", "$15"),
)

_CERTAINTY_INSTRUCTIONS = (
    'Someone answered a question from one sentence. Is the answer "certain" from that sentence, or a '
    '"guess"? Reply in JSON.'
)
_CERTAINTY_EXAMPLES = (
    ("Our street was flooded.", "Is your street in a flood zone?", "yes", "guess"),
    ("I live in Rome.", "Do you live in Italy?", "yes", "certain"),
    ("I have no car.", "Do you have a driving licence?", "no", "guess"),
    ("I bought a sofa.", "Is the item a laptop?", "no", "certain"),
    ("My sister is a pilot.", "Do you work for an airline?", "yes", "guess"),
)


async def request_fields(
    llm: TextGenerator, text: str, fields: Sequence[Fact], variant: int
) -> dict[str, Any]:
    """Ask `llm` to copy the value of each of `fields` from `text`.

    `variant` is passed to `Prompt`, to get an independent reply to the same request.

    Returns:
        The unverified values by field name, or an empty dict if the reply is unusable.
    """
    field_lines = "\n".join(f"{field.name} ({_describe_type(field)}): {field.question}" for field in fields)
    examples = ((_COPY_EXAMPLE[0], _to_compact_json(_COPY_EXAMPLE[1])),)
    schema = _build_object_schema(
        {field.name: _make_nullable(_build_reply_schema(field)) for field in fields}
    )
    return await request_json(
        llm, Prompt(_COPY_INSTRUCTIONS, f"Fields:\n{field_lines}\n\nText: {text}", examples, schema, variant)
    )


async def request_answer(llm: TextGenerator, text: str, question: str, options: Sequence[str] = ()) -> str:
    """Ask `llm` a `question` about `text`, with any `options` to choose from.

    Return its answer or `NOT_STATED`.
    """
    template = "Text: {}\nQuestion: {}"
    examples = tuple(
        (template.format(*example[:2]), _to_compact_json({"answer": example[3]}))
        for example in _ANSWER_EXAMPLES
    )
    prompt = Prompt(
        _ANSWER_INSTRUCTIONS,
        template.format(text, _append_options(question, options)),
        examples,
        _build_object_schema(_build_answer_property(options)),
    )
    return _extract_answer(await request_json(llm, prompt), options)


async def request_quoted_answer(
    llm: TextGenerator, text: str, question: str, options: Sequence[str]
) -> tuple[str, str]:
    """Ask `llm` for the sentence of `text` that answers `question`, and for one of `options`. Return both."""
    # Reverse the order of `request_answer`, so that position bias cannot make the two prompts agree.
    template, options = "Question: {1}\nText: {0}", options[::-1]
    examples = tuple(
        (template.format(*example[:2]), _to_compact_json({"quote": example[2], "answer": example[3]}))
        for example in _ANSWER_EXAMPLES[:-1]
    )
    schema = _build_object_schema({"quote": {"type": "string"}, **_build_answer_property(options)})
    reply = await request_json(
        llm,
        Prompt(
            _QUOTE_INSTRUCTIONS, template.format(text, _append_options(question, options)), examples, schema
        ),
    )
    return str(reply.get("quote") or ""), _extract_answer(reply, options)


async def is_certain(llm: TextGenerator, quote: str, question: str, answer: str) -> bool:
    """Ask `llm` whether `quote` alone makes `answer` to `question` certain, and not a guess."""
    template = "Sentence: {}\nQuestion: {}\nAnswer: {}"
    examples = tuple(
        (template.format(*example[:3]), _to_compact_json({"verdict": example[3]}))
        for example in _CERTAINTY_EXAMPLES
    )
    schema = _build_object_schema({"verdict": {"type": "string", "enum": ["certain", "guess"]}})
    reply = await request_json(
        llm, Prompt(_CERTAINTY_INSTRUCTIONS, template.format(quote, question, answer), examples, schema)
    )
    return reply.get("verdict") == "certain"


async def request_json(llm: TextGenerator, prompt: Prompt) -> dict[str, Any]:
    """Send `prompt` to `llm`, and return the first JSON object in the reply, or else an empty dict."""
    with suppress(ProgramRejectedError, ValueError, RecursionError):
        reply_text = await request_reply(llm, prompt)
        return dict(json.JSONDecoder().raw_decode(reply_text, reply_text.index("{"))[0])
    return {}


def _extract_answer(reply: dict[str, Any], options: Sequence[str]) -> str:
    """Return the reply's answer, matched to `options`: a model may write "Yes." for "yes"."""
    reply_text = str(reply.get("answer", NOT_STATED))
    matching_options = [
        option for option in options if option.casefold() == reply_text.casefold().strip(" .")
    ]
    return matching_options[0] if len(matching_options) == 1 and reply_text not in options else reply_text


def _append_options(question: str, options: Sequence[str]) -> str:
    return question if set(options) <= {"yes", "no"} else f"{question} (one of: {', '.join(options)})"


def _build_answer_property(options: Sequence[str]) -> Schema:
    return {"answer": {"type": "string", **({"enum": [*options, NOT_STATED]} if options else {})}}


def _describe_type(fact: Fact) -> str:
    if fact.is_list:
        return f"list of {_describe_type(fact.item)}"
    if fact.fields:
        return (
            "{"
            + ", ".join(
                f"{field.name} ({_describe_type(field)})"
                for field in fact.fields
                if field.extraction_method == "copied"
            )
            + "}"
        )
    if fact.type == "string" and 0 < len(fact.options) <= _MAX_OPTIONS_IN_PROMPT:
        return f"one of: {', '.join(fact.options)}"
    return "number" if fact.type == "number" else "date" if fact.is_date else "text"


def _build_reply_schema(fact: Fact) -> Schema:
    """Return the schema of `fact` without bounds, which could force a model to alter a true value."""
    if fact.is_list:
        return {"type": "array", "items": _build_reply_schema(fact.item)}
    if fact.fields:
        return _build_object_schema(
            {
                field.name: _make_nullable(_build_reply_schema(field))
                for field in fact.fields
                if field.extraction_method == "copied"
            }
        )
    if fact.type == "string" and 0 < len(fact.options) <= _MAX_OPTIONS_IN_SCHEMA:
        return {"type": "string", "enum": fact.options}
    return {"type": fact.type}


def _make_nullable(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "null"}]}


def _build_object_schema(fields: Schema) -> Schema:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def _to_compact_json(reply: object) -> str:
    return json.dumps(reply, separators=(",", ":"))
