"""Rulebooks: people write the rules in TOML, a model extracts the facts, and a solver makes the decision."""
