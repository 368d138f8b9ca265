"""Parses a language model's reply into steps, including tool calls that it wrote as text."""
