"""Encodes sentences that order things, such as "red book is left of blue book", in SMT-LIB.

Each thing gets a distinct integer position. Sentences must be normalized by `normalize_sentence`, and one
that does not match `_POSITION_PATTERN` is rejected.
"""

import re

from solvers.errors import ProgramRejectedError
from solvers.formalization.logic.sentences import negate_if
from solvers.parsing.tokenizer import ORDINALS, extract_stems

# Each scale has two ends. Each end lists its comparatives and then its superlatives, separated by "|".
_SCALES = (
    ("left of|leftmost|from left", "right of|rightmost|from right"),
    ("finished above|before|ahead of|first", "finished below|after|behind|last|to last"),
    ("above|highest|from top", "below|lowest|from bottom"),
    ("older than|oldest", "newer than|younger than|newest|youngest"),
    ("less expensive than|cheaper than|cheapest", "more expensive than|most expensive"),
    ("taller than|tallest", "shorter than|shortest"),
    ("heavier than|heaviest", "lighter than|lightest"),
    ("faster than|fastest", "slower than|slowest"),
    ("bigger than|biggest", "smaller than|smallest"),
)
_SCALE_ENDS = {
    word: (scale, end)
    for scale, ends in enumerate(_SCALES)
    for end in (0, 1)
    for word in ends[end].split("|")
}
_ORDINAL = "|".join(list(ORDINALS)[1:])
_POSITION_PATTERN = re.compile(
    rf"(?P<thing>[\w ]+?) (?P<verb>is|are|finished) (?P<not>not )?(?:to )??(?:(?P<count>{_ORDINAL})\b ?)?"
    rf"(?:(?P<end>{'|'.join(_SCALE_ENDS)})(?: (?P<other>[\w ]+))?)?"
)


class OrderingEncoder:
    """Encodes positions, counted from 1, on the scale that the first encoded sentence uses.

    Attributes:
        identifiers: The SMT-LIB identifier of each thing, by name.
    """

    def __init__(self, things: list[str]) -> None:
        """Create an encoder for `things`. Raises `ProgramRejectedError` for a duplicate or invalid name."""
        self.identifiers = {thing: thing.replace(" ", "_") for thing in things}
        self._scale_index: int | None = None
        if len(self.identifiers) != len(things) or not all(
            re.fullmatch(r"[a-z][\w ]*", thing) for thing in things
        ):
            raise ProgramRejectedError('"things" lists each thing once, by a name of plain words.')

    @staticmethod
    def can_parse(sentence: str) -> bool:
        """Return whether `sentence` gives one thing's position, or compares two things."""
        if not (match := _POSITION_PATTERN.fullmatch(sentence)) or not (match["count"] or match["end"]):
            return False
        is_comparative = bool(re.search(r"(of|than|above|below|before|after|behind)$", match["end"] or ""))
        return is_comparative == bool(match["other"]) and not (is_comparative and match["count"])

    def build_declarations(self) -> list[str]:
        """Return the lines that declare distinct positions. Call it after encoding the sentences."""
        variables = list(map(self.get_position_variable, self.identifiers))
        first_end_words = _SCALES[self._scale_index or 0][0].split("|")
        return [
            f"; Place 1 is the {next(word for word in first_end_words if word.endswith('st'))}.",
            *(
                f"(declare-const {variable} Int) (assert (<= 1 {variable} {len(variables)}))"
                for variable in variables
            ),
            f"(assert (distinct {' '.join(variables)}))",
        ]

    def encode_sentence(self, sentence: str) -> str:
        """Return the SMT-LIB formula for `sentence`.

        Raises:
            ProgramRejectedError: It cannot be parsed, names an unknown thing, or uses another scale than
                earlier sentences.
        """
        if not self.can_parse(sentence) or not (match := _POSITION_PATTERN.fullmatch(sentence)):
            raise ProgramRejectedError(
                f'Cannot read "{sentence}". Write "a is left of b" or "a is second from the left".'
            )
        variable, end_word = self.get_position_variable(match["thing"]), match["end"] or "first"
        scale_index, is_from_last_end = (
            _SCALE_ENDS.get(f"{match['verb']} {end_word}") or _SCALE_ENDS[end_word]
        )
        if self._scale_index not in (None, scale_index):
            raise ProgramRejectedError(
                f'"{sentence}" orders things in another way than the sentences before it.'
            )
        self._scale_index = scale_index
        if match["other"]:
            other_variable = self.get_position_variable(match["other"])
            return negate_if(
                f"({'>' if is_from_last_end else '<'} {variable} {other_variable})", match["not"]
            )
        ordinal = ORDINALS[match["count"] or "first"]
        return negate_if(
            f"(= {variable} {len(self.identifiers) + 1 - ordinal if is_from_last_end else ordinal})",
            match["not"],
        )

    def mentions_fact(self, sentence: str, fact: str) -> bool:
        """Return whether `sentence` names the things in `fact`, and also its position if it gives one."""
        match, sentence_stems = _POSITION_PATTERN.fullmatch(fact), extract_stems(sentence)
        assert match is not None
        common_stems = set.intersection(*map(extract_stems, self.identifiers))
        names_things = all(
            (extract_stems(thing) - common_stems) & sentence_stems
            for thing in (match["thing"], match["other"])
            if thing
        )
        return names_things and (
            bool(match["other"]) or extract_stems(match["count"] or match["end"]) <= sentence_stems
        )

    def get_position_variable(self, phrase: str) -> str:
        """Return the variable for the position of the thing that `phrase` names.

        `phrase` may add a noun to the name, as "red book" does to "red".

        Raises:
            ProgramRejectedError: `phrase` does not match exactly one thing.
        """
        phrase_stems, stems_without_noun = extract_stems(phrase), extract_stems(phrase.rpartition(" ")[0])
        exact_matches = [
            thing for thing in self.identifiers if thing.replace(" ", "") == phrase.replace(" ", "")
        ]
        matches = exact_matches or [
            thing
            for thing in self.identifiers
            if phrase_stems <= extract_stems(thing) or stems_without_noun == extract_stems(thing)
        ]
        if len(matches) != 1:
            raise ProgramRejectedError(f'"{phrase}" is not one of the "things".')
        return f"{self.identifiers[matches[0]]}_place"
