"""Compiles a logic puzzle, written in controlled English that a small model can produce, to SMT-LIB.

`OrderingEncoder` handles puzzles that put things in order, and `PropertyEncoder` handles properties and
if-then rules. A fact is asserted only if a sentence of the problem supports it, which excludes the model's
own deductions. The error messages are sent to the model as feedback.
"""

import contextlib
import re
from collections.abc import Sequence
from itertools import takewhile

from solvers.errors import ProgramRejectedError
from solvers.formalization.logic.ordering import OrderingEncoder
from solvers.formalization.logic.properties import PropertyEncoder
from solvers.formalization.logic.sentences import convert_to_statement, normalize_sentence
from solvers.parsing.tokenizer import extract_stems
from solvers.problem_statement import OPTION_PATTERN, parse_options, split_sentences
from solvers.proof import ConstraintSet

MAX_SENTENCES = 200
MAX_THINGS = 30

_INTERROGATIVES = ("who", "what", "which")

type LogicEncoder = OrderingEncoder | PropertyEncoder


def compile_logic(
    problem: str, things: Sequence[str], facts: Sequence[str], answer: Sequence[str]
) -> ConstraintSet:
    """Compile the model's restatement of `problem` to an SMT-LIB program.

    Args:
        problem: The original problem.
        things: The entities that it mentions.
        facts: Its facts, one sentence each. A fact that cannot be parsed or has no support in `problem` is
            omitted.
        answer: One sentence to decide, several sentences to choose from, or the things whose positions are
            asked.

    Raises:
        ProgramRejectedError: A size limit is exceeded, no fact remains, or a thing or the question cannot be
            encoded.
    """
    if not 0 < len(facts) + len(answer) <= MAX_SENTENCES or len(things) > MAX_THINGS:
        raise ProgramRejectedError(
            f'Write 1 to {MAX_SENTENCES} "facts", an "answer", and at most {MAX_THINGS} "things".'
        )
    things, facts, answer = (
        [normalize_sentence(text) for text in lines] for lines in (things, facts, answer)
    )
    answer = [convert_to_statement(text, [*things, *facts]) for text in answer]
    options = [normalize_sentence(text) for text in parse_options(problem).values()]
    is_ordering = len(things) > 1 and any(map(OrderingEncoder.can_parse, facts))
    if options and all(" " in text for text in options):
        answer = (
            options
            if all(map((OrderingEncoder if is_ordering else PropertyEncoder).can_parse, options))
            else answer
        )
    if unknown_things := [
        thing for thing in things if is_ordering and not extract_stems(thing) & extract_stems(problem)
    ]:
        raise ProgramRejectedError(
            f'The problem does not speak of "{unknown_things[0]}". Name things in its own words.'
        )
    encoder = OrderingEncoder(things) if is_ordering else PropertyEncoder(facts, answer)
    # The question, and any text after it, states no facts.
    premises = takewhile(
        lambda text: not text.endswith("?"), split_sentences(OPTION_PATTERN.sub("", problem))
    )
    source_sentences = [normalize_sentence(text) for text in premises] or [
        normalize_sentence(text) for text in split_sentences(problem)[1:]
    ]
    # The sentence that introduces the things names all of them, so it would support any comparison.
    introductions = (
        text
        for text in source_sentences
        if is_ordering and all(extract_stems(thing) & extract_stems(text) for thing in things)
    )
    if (introduction := next(introductions, None)) and not OrderingEncoder.can_parse(introduction):
        source_sentences.remove(introduction)
    # Omitting a fact can leave the answer undetermined, but cannot make it wrong.
    supported_facts = [
        fact
        for fact in facts
        if encoder.can_parse(fact) and any(_supports_fact(encoder, text, fact) for text in source_sentences)
    ]
    if not supported_facts or not answer:
        raise ProgramRejectedError(
            'Copy each of the problem\'s "facts", one a sentence, and its question as "answer".'
        )
    assertions = [f"(assert {encoder.encode_sentence(fact)})" for fact in supported_facts]
    question_lines, asked_names = _encode_question(encoder, answer)
    notes = (
        f"; Left out, as the problem does not say it in this form: {fact}"
        for fact in facts
        if fact not in supported_facts
    )
    source = "\n".join([*notes, *encoder.build_declarations(), *assertions, *question_lines])
    return ConstraintSet(language="smtlib", source=source, asked=asked_names)


def _supports_fact(encoder: LogicEncoder, sentence: str, fact: str) -> bool:
    """Return whether `sentence` can be the source of `fact`.

    If both encode to formulas over the same variables, the formulas must be equal. Otherwise their words are
    compared.
    """
    fact_formula = encoder.encode_sentence(fact)
    with contextlib.suppress(ProgramRejectedError):
        sentence_formula = encoder.encode_sentence(sentence)
        if (
            set(re.findall(r"\w+_\w+", sentence_formula))
            == set(re.findall(r"\w+_\w+", fact_formula))
            != set()
        ):
            return sentence_formula == fact_formula
    return encoder.mentions_fact(sentence, fact)


def _encode_question(encoder: LogicEncoder, answer: list[str]) -> tuple[list[str], tuple[str, ...]]:
    """Return the SMT-LIB lines that define the answer, and the asked names."""
    first_word, _, predicate = answer[0].partition(" ")
    if isinstance(encoder, OrderingEncoder) and all(sentence in encoder.identifiers for sentence in answer):
        return [], tuple(map(encoder.get_position_variable, answer))
    if isinstance(encoder, OrderingEncoder) and len(answer) == 1 and first_word in _INTERROGATIVES:
        predicate = re.sub(r"^\w+ (?=is |are |finished )", "", predicate)
        cases = {
            name: encoder.encode_sentence(f"{thing} {predicate}")
            for thing, name in encoder.identifiers.items()
        }
        constructors = " ".join(f"({name})" for name in cases)
        return [f"(declare-datatype Thing ({constructors}))", *_encode_choice(cases, first_word, "Thing")], (
            first_word,
        )
    if len(answer) == 1:
        return ["(declare-const answer Bool)", f"(assert (= answer {encoder.encode_sentence(answer[0])}))"], (
            "answer",
        )
    cases = {str(number): encoder.encode_sentence(sentence) for number, sentence in enumerate(answer, 1)}
    return _encode_choice(cases, "choice", "Int"), ("choice",)


def _encode_choice(cases: dict[str, str], name: str, sort: str) -> list[str]:
    """Declare `name`, and set it to the key of the only true formula in `cases`.

    It is unconstrained unless exactly one is true, because asserting that one is would add information.
    """
    implications = " ".join(f"(=> {condition} (= {name} {value}))" for value, condition in cases.items())
    at_most_one = f"((_ at-most 1) {' '.join(cases.values())})"
    return [f"(declare-const {name} {sort})", f"(assert (=> {at_most_one} (and {implications})))"]
