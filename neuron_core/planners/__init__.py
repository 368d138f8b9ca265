"""Planners, which propose the next steps of a run: by ordered rules, or by asking a language model."""
