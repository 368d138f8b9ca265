"""Parses the conclusion of a model's reasoning in prose into typed values for a program's variables."""

from solvers.verification.conclusions.parser import ConclusionParser, ParsedAnswer, extract_conclusion

__all__ = ["ConclusionParser", "ParsedAnswer", "extract_conclusion"]
