"""Text normalization that the ordering encoder and the property encoder share."""

import re


def normalize_sentence(sentence: str) -> str:
    """Lowercase `sentence`, expand its negative contractions, and remove articles and punctuation.

    It is truncated to 300 characters. Any other unsupported character becomes "?", which no encoder can
    parse.
    """
    text = re.sub(r"\bcan(?:not|['’]t)\b", "can not", sentence[:300].lower())
    text = re.sub(r"n['’]t\b", " not", re.sub(r"\bwon(?=['’]t)", "willn", text))
    text = re.sub(r"^(if [^,]*), (?!.*\bthen\b)([^,]*)$", r"\1 then \2", text)
    text = " ".join(re.sub(r"[-_,]|[.?!]\s*$", " ", text).split())
    return re.sub(
        r"[^a-z0-9 ]", "?", re.sub(r"\b(?:an?|the) (?!(?:is|are|and|or|then|finished)\b)", "", text)
    )


def convert_to_statement(question: str, known_texts: list[str]) -> str:
    """Convert a yes-or-no question to a statement: "is rex shy" becomes "rex is shy".

    Args:
        question: A normalized sentence. One that does not start with an auxiliary verb keeps its word order.
        known_texts: The things and facts, which show how many words the subject has.
    """
    verb, *words = question.removeprefix("is it true that ").split() or [""]
    if verb not in ("is", "are", "was", "were", "does", "do", "did", "can", "will"):
        return " ".join([verb, *words])
    prefixes = (" ".join(words[:word_count]) for word_count in range(len(words) - 1, 0, -1))
    text = "\n".join(known_texts)
    subjects = (
        prefix
        for prefix in prefixes
        if re.search(rf"(?m)^{re.escape(prefix)}$|\b{re.escape(prefix)} {verb} ", text)
    )
    word_count = len(next(subjects, "").split()) or 1
    return " ".join([*words[:word_count], verb, *words[word_count:]]).replace(" did finish ", " finished ")


def negate_if(formula: str, condition: object) -> str:
    """Return the SMT-LIB negation of `formula` if `condition` is truthy, and otherwise `formula`."""
    return f"(not {formula})" if condition else formula
