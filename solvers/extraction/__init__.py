"""Extracts typed facts from free text with a language model, and verifies them before they are used.

A number, date or name is "copied": code must find the model's value in the text (`span_extractor`). A boolean
or category is "judged": independent prompts must agree on it (`classifier`). A fact that fails verification
stays unknown.
"""
