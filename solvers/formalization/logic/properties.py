"""Encodes sentences that state properties and if-then rules as propositional formulas in SMT-LIB.

A claim, such as "rex is loud", is a subject and a phrase, and becomes one boolean variable. The phrase is not
parsed: two claims are equal if their stemmed words are. A universal rule, such as "every dog is loud", is
instantiated for each known subject. Sentences must be normalized by `normalize_sentence`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from solvers.errors import ProgramRejectedError
from solvers.formalization.logic.sentences import negate_if
from solvers.parsing.tokenizer import extract_stems, stem_word

_COPULAS = "is|are|was|were"
_CLAIM_PATTERN = re.compile(
    rf"(?:(?P<subject>[a-z][\w ]*?) )??(?P<verb>{_COPULAS}|does|do|did|can|will) "
    r"(?P<not>not )?(?P<phrase>\w[\w ]*)"
    r"|(?P<just_not>not )?(?P<word>\w+)|(?P<doer>[a-z]\w*) (?P<deed>\w[\w ]*)"
)
_UNIVERSAL_PATTERN = re.compile(
    rf"(?P<scope>every|each|all|no) (?P<kind>\w[\w ]*?(?= (?:{_COPULAS}|does|do|can) )|\w+) (?P<has>.+)"
    r"|(?P<kinds>\w+) (?P<are>are .+)"
)
_CONDITIONAL_PATTERNS = (
    re.compile(r"if (?P<condition>.+?) then (?P<result>.+)"),
    re.compile(r"(?P<condition>.+?) only (?:if|when) (?P<result>.+)"),
    re.compile(r"(?P<result>.+?) (?:if|when|whenever) (?P<condition>.+)"),
)
_PRONOUN_PATTERN = re.compile(r"\b(?:someone|something|anyone|anything|it|they)\b")
# Inside a phrase, these words would quantify, add a condition or negate, so "not" would no longer give the
# opposite claim.
_LOGICAL_WORD_PATTERN = re.compile(
    r"\b(?:not|no|none|never|nobody|nothing|neither|nor|either|only|all|every\w*|each|any\w*|some\w*|most|many"
    r"|few|both|if|then|when\w*|unless|because|may|might|must|always|often|usually|who|what|which|that)\b"
)
_HEDGE_PATTERN = re.compile(r"\b(?:some|sometimes|most|many|few|may|might|often|usually|not all|not every)\b")


@dataclass(frozen=True)
class _Claim:
    subject: str
    verb: str
    phrase: str
    is_negated: bool

    @property
    def key(self) -> tuple[str, ...]:
        """The identity of the claim's variable.

        It is equal for "rex has tail" and "rex does have tail", and differs between "is chased" and "chases".
        """
        words = self.phrase.split()
        is_verb_significant = self.verb == "can" or (self.verb == "is" and words[0].endswith("ed"))
        words = [*self.subject.split(), *[self.verb] * is_verb_significant, *words]
        return tuple(stem_word({"has": "have"}.get(word, word)) for word in words)


class PropertyEncoder:
    """Encodes claims as boolean variables, which stay free unless a fact decides them (open world)."""

    def __init__(self, facts: list[str], questions: list[str]) -> None:
        """Collect the subjects that the sentences in `facts` and `questions` name."""
        specific_sentences = (
            sentence
            for sentence in (*facts, *questions)
            if self.can_parse(sentence) and not _is_universal(sentence)
        )
        subjects = (
            claim.subject
            for sentence in specific_sentences
            for part in _split_implication(sentence)
            for claim in _parse_claims(part)
        )
        self._subjects = list(dict.fromkeys(subjects))
        # An asked rule is entailed only if it also holds for a subject that no fact names.
        if not self._subjects or any(map(_is_universal, questions)):
            self._subjects.append("another")
        self._variable_names: dict[tuple[str, ...], str] = {}

    @staticmethod
    def can_parse(sentence: str) -> bool:
        """Return whether `sentence` is a combination of claims, or a rule over claims."""
        return all(map(_parse_claims, _split_implication(sentence)))

    def build_declarations(self) -> list[str]:
        """Return the declarations of the variables in the sentences that have been encoded so far."""
        return [f"(declare-const {name} Bool)" for name in self._variable_names.values()]

    def encode_sentence(self, sentence: str) -> str:
        """Return the SMT-LIB formula for `sentence`. Raises `ProgramRejectedError` if it cannot be parsed."""
        if not self.can_parse(sentence):
            raise ProgramRejectedError(
                f'Cannot read "{sentence}". Write "Rex is a dog" or "Every dog has a tail".'
            )
        instances = []
        for subject in self._subjects if _is_universal(sentence) else ["it"]:
            *condition, consequent = map(self._encode_claims, _split_implication(sentence, subject))
            consequent = negate_if(consequent, sentence.startswith("no "))
            instances.append(f"(=> {condition[0]} {consequent})" if condition else consequent)
        return f"(and {' '.join(instances)})" if instances[1:] else instances[0]

    def mentions_fact(self, sentence: str, fact: str) -> bool:
        """Return whether `sentence` contains the words of `fact`, and asserts them as strongly.

        A hedged sentence supports nothing. A conditional or a disjunction does not support an unconditional
        claim.
        """
        content_stems = extract_stems(fact) - extract_stems(
            "every each all no is are does do not if then and or it they someone"
        )
        if not content_stems <= extract_stems(sentence) or _HEDGE_PATTERN.search(sentence):
            return False
        if len(_split_implication(fact)) > 1:
            return True
        if re.search(r"\b(if|when|whenever|unless)\b", sentence) or (
            " or " in sentence and " or " not in fact
        ):
            return False
        # Each claim must have the same polarity as the clause that it comes from.
        clauses = re.split(r" (?:and|but|or) ", sentence)
        return all(
            any(
                extract_stems(claim.phrase) & extract_stems(clause)
                and claim.is_negated == bool(re.search(r"\b(not|no|never|neither|nor)\b", clause))
                for clause in clauses
            )
            for claim in _parse_claims(fact)
        )

    def _encode_claims(self, text: str) -> str:
        literals = []
        for claim in _parse_claims(text, self._subjects):
            name = "_".join(f"{claim.subject} {claim.verb} {claim.phrase}".split())
            literals.append(negate_if(self._variable_names.setdefault(claim.key, name), claim.is_negated))
        return f"({'or' if ' or ' in text else 'and'} {' '.join(literals)})" if literals[1:] else literals[0]


def _match_conditional(sentence: str) -> re.Match[str] | None:
    return next((match for pattern in _CONDITIONAL_PATTERNS if (match := pattern.fullmatch(sentence))), None)


def _is_universal(sentence: str) -> bool:
    """Return whether `sentence` applies to every subject."""
    if _match_conditional(sentence):
        return bool(re.match(r"(?:if )?(?:some|any)(?:one|thing) ", sentence))
    return bool(_UNIVERSAL_PATTERN.fullmatch(sentence))


def _split_implication(sentence: str, subject: str = "it") -> list[str]:
    """Return a rule's condition and consequent for `subject`, or `[sentence]` if it is not a rule."""
    if rule := _match_conditional(sentence):
        parts = [rule["condition"], rule["result"]]
        return [_PRONOUN_PATTERN.sub(subject, part) for part in parts] if _is_universal(sentence) else parts
    if rule := _UNIVERSAL_PATTERN.fullmatch(sentence):
        return [f"{subject} is {rule['kind'] or rule['kinds']}", f"{subject} {rule['has'] or rule['are']}"]
    return [sentence]


def _parse_claims(text: str, subjects: Sequence[str] = ()) -> list[_Claim]:
    """Parse claims that are joined by "and" or by "or". Return [] unless all of `text` can be parsed.

    A claim without a subject inherits that of the previous claim.
    """
    claims: list[_Claim] = []
    for part in re.split(r" (?:and|or) ", text):
        match, previous_claim = _CLAIM_PATTERN.fullmatch(part), claims[-1] if claims else None
        if not match or not (previous_claim or match["subject"] or match["doer"]):
            return []
        if match["verb"]:
            verb = "is" if match["verb"] in _COPULAS.split("|") else match["verb"]
            subject = match["subject"] or claims[-1].subject
            claim = _Claim(subject, verb, match["phrase"], bool(match["not"]))
        elif match["doer"] and (not previous_claim or match["doer"] in (previous_claim.subject, *subjects)):
            claim = _Claim(match["doer"], "", match["deed"], is_negated=False)
        elif previous_claim and (match["just_not"] or not previous_claim.is_negated):
            # In "likes tea or coffee" the second claim inherits the verb. "Not big or brown" is rejected,
            # because it may negate one claim or both.
            inherited_verb = (
                previous_claim.phrase.split()[:-1][:1]
                if match["word"] and previous_claim.verb != "is"
                else []
            )
            phrase = " ".join([*inherited_verb, match["word"] or part])
            claim = _Claim(previous_claim.subject, previous_claim.verb, phrase, bool(match["just_not"]))
        else:
            return []
        if _LOGICAL_WORD_PATTERN.search(f"{claim.subject} {claim.phrase}"):
            return []
        claims.append(claim)
    return [] if " and " in text and " or " in text else claims
