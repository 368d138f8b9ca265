"""The notifier's evaluator: checks with regular expressions that a model's text agrees with the facts.

A rejection reason is sent to the model as feedback. Published evaluation figures depend on its wording.
"""

import re
from collections.abc import Iterator, Sequence
from decimal import ROUND_DOWN, ROUND_HALF_UP, Decimal

from lantern.alerts.wording import RECOVERY_PREFIX
from neuron_core import CompletionStep, RunState, Step, to_single_line

_MAX_TEXT_LENGTH = 400
_SIGNAL_PATTERNS = {
    "memory": r"\bmemory\b|\bram\b",
    "CPU": r"\bcpus?\b|\bprocessors?\b",
    "disk": r"\bdis[kc]s?\b|\bstorage\b|\bdrives?\b|\bfile ?systems?\b|\binodes?\b",
    "load": r"\b(?:work|over)?load(?:ed)?\b",
    "uptime": r"\buptime\b",
    "the health check": r"\bhealth\b|\bchecks?\b",
    "the connection": r"\bsilen|\banswer|\brespon|\bconnect|reach|\boffline\b|\bonline\b",
}
_UNITS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
    sixteen seventeen eighteen nineteen""".split()  # noqa: SIM905
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_NUMBER_WORD_VALUES = {word: value for value, word in enumerate(_UNITS)} | {
    word: 20 + 10 * index for index, word in enumerate(_TENS)
}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 1000, "million": 10**6, "billion": 10**9}
_NUMBER_WORD_PATTERN = "|".join([*_NUMBER_WORD_VALUES, *_SCALES])
_NUMBER_IN_WORDS = re.compile(
    rf"\b(?:{_NUMBER_WORD_PATTERN})\b(?:[ -](?:point )?(?:{_NUMBER_WORD_PATTERN})\b)*"
)
_NUMBER_IN_DIGITS = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?")
# A period inside a number (70.1) or a file name does not end a sentence.
_SENTENCE_END = re.compile(r"""[.!?…。！？]+["')”’]*(?:\s+|$|(?<=[a-z%][.!?])(?=[A-Z]))|\n+""")
_HEALTHY_CLAIM = re.compile(
    r"\b(?:is|are|am|looks?|feels?|seems?)(?: \w+ly)? (?:fine|ok|okay|normal|healthy|good)\b"
    r"|\bback (?:down )?to normal\b|\b(?:has|have) recovered\b"
)
_RECOVERY_CLAIM = re.compile(
    r"\b(?:back|again|recover\w*|normal|fine|ok|okay|healthy|good|better|down|dropped|fallen|eased|below"
    r"|under|resolved|cleared|no longer)\b"
)


def faithful_sentence(step: Step, state: RunState) -> str | None:
    """Return the reason to reject a completion `step`, given the facts in `state.input`, or None."""
    if not isinstance(step, CompletionStep):
        return None
    return find_rejection_reason(str(step.output.get("text", "")), state.input["facts"])


def find_rejection_reason(text: str, facts: Sequence[str]) -> str | None:
    """Check the length, numbers, signal names and sentiment of a model's text.

    Args:
        text: The model's reply.
        facts: The lines from `wording.format_fact` that the model was asked to phrase.

    Returns:
        Feedback for the model about the first failed check, or None if `text` passes.
    """
    normalized_text = to_single_line(text, len(text)).lower()
    sentence_count = sum(any(character.isalnum() for character in part) for part in _SENTENCE_END.split(text))
    if sentence_count > 2 or len(normalized_text) > _MAX_TEXT_LENGTH:
        return "That is too long. Write at most two short sentences."
    if normalized_text.startswith(("{", "[", "```")):
        return "Write a plain sentence, not JSON."
    allowed_numbers = {
        rounded_value
        for value in _extract_numbers(" ".join(facts).lower())
        for rounded_value in _list_roundings(value)
    }
    if unsupported_numbers := [
        value for value in _extract_numbers(normalized_text) if value not in allowed_numbers
    ]:
        return f"The number {unsupported_numbers[0]} is not in the facts. Use only the numbers that are."
    for fact in facts:
        subject = fact.partition(": ")[2].lower()
        for name, pattern in _SIGNAL_PATTERNS.items():
            if re.match(pattern, subject) and not re.search(pattern, normalized_text):
                return f"Name {name} in your sentence."
    recovery_flags = [fact.startswith(RECOVERY_PREFIX) for fact in facts]
    if not any(recovery_flags) and _HEALTHY_CLAIM.search(normalized_text):
        return "The facts describe a problem. Do not say that all is well."
    if any(recovery_flags) and not _RECOVERY_CLAIM.search(normalized_text):
        return "Say that it is back to normal."
    return None


def _extract_numbers(text: str) -> Iterator[Decimal]:
    for digits in _NUMBER_IN_DIGITS.findall(text):
        yield Decimal(digits.replace(",", ""))
    for match in _NUMBER_IN_WORDS.finditer(text):
        # A bare "one", as in "one of my disks", is not a measurement.
        if match[0] != "one" or text[match.end() :].startswith((" per", "%")):
            yield _parse_number_words(match[0])


def _parse_number_words(words: str) -> Decimal:
    integer_words, _, fraction_words = words.replace("-", " ").partition(" point ")
    total = 0
    for word in integer_words.split():
        total = max(total, 1) * _SCALES[word] if word in _SCALES else total + _NUMBER_WORD_VALUES[word]
    digits = "".join(str(_NUMBER_WORD_VALUES.get(word, 0)) for word in fraction_words.split())
    return Decimal(f"{total}.{digits}")


def _list_roundings(value: Decimal) -> set[Decimal]:
    """Return `value`, and `value` truncated and rounded to 0 and 1 decimals: "91%" may stand for 91.4%."""
    return {value} | {
        (value * scale).to_integral_value(rounding_mode) / scale
        for scale in (1, 10)
        for rounding_mode in (ROUND_DOWN, ROUND_HALF_UP)
    }
