"""Maps labels such as "Tuesday" or "third" to numbers, for programs that encode them as integers."""

import calendar
import re
from fractions import Fraction

from solvers.parsing.tokenizer import ORDINALS, stem_word
from solvers.parsing.values import ParsedNumber, TextItem
from solvers.verification.conclusions.allowlist import FILLER_STEMS

_WORD = r"(?:the |an? )?([^\W\d]+)"
_ENUMERATION = re.compile(rf"{_WORD}(?:, {_WORD})+,? (?:and|or) {_WORD}")
_WEEKDAYS = [day.lower() for day in calendar.day_name]


def build_label_numbers(problem: str, program_source: str, first_number: int) -> dict[str, int]:
    """Return the number of each lowercase label.

    A legend in the program's comments has the highest priority, then an enumeration in the problem ("red,
    green and blue"), then the order of months, weekdays and ordinals.

    Args:
        problem: The problem text.
        program_source: The source of the program.
        first_number: The number that the program starts counting from, 0 or 1.
    """
    numbers = {month.lower(): number for number, month in enumerate(calendar.month_name) if month}
    numbers |= {
        word: number for words in (_WEEKDAYS, ORDINALS) for number, word in enumerate(words, first_number)
    }
    for enumeration in _ENUMERATION.finditer(problem.lower()[:5000]):
        words = re.findall(_WORD, re.sub(r",? (?:and|or) ", ", ", enumeration[0]))
        numbers |= {word: number for number, word in enumerate(words, first_number)}
    comments = "\n".join(re.findall(r"[;%#](.*)", program_source)).lower()
    # A legend is "1 = Monday, 2 = Tuesday" or "Monday = 1, Tuesday = 2".
    legend = max(
        re.findall(r"(\d{1,3}) ?[=:] ?([^\W\d]+)", comments),
        [pair[::-1] for pair in re.findall(r"([^\W\d]+) ?[=:] ?(\d{1,3})\b", comments)],
        key=len,
    )
    for number, word in legend:
        if day := next(
            (
                day_number
                for day_number, name in enumerate(_WEEKDAYS, 1)
                if name.startswith(word) and word[2:]
            ),
            0,
        ):
            week_start = (
                min(int(number), 1) if 0 not in (int(legend_number) for legend_number, _ in legend) else 0
            )
            numbers |= {
                name: (int(number) + day_number - day - week_start) % 7 + week_start
                for day_number, name in enumerate(_WEEKDAYS, 1)
            }
        numbers[word] = int(number)
    return numbers


def replace_labels(items: list[TextItem], label_numbers: dict[str, int]) -> list[TextItem]:
    """Return `items` with each label given its value from `label_numbers`. Filler words are unchanged."""
    words = [item.text.lower() for item in items]
    return [
        TextItem(item.text, ParsedNumber(Fraction(label_numbers[word])))
        if word in label_numbers and stem_word(word) not in FILLER_STEMS
        else item
        for item, word in zip(items, words, strict=True)
    ]
