"""Prompts a language model to formalize a problem, and compiles its reply to a solver's program."""
