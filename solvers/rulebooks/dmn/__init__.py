"""Reads DMN models, whose decision tables and simple FEEL expressions become a rulebook."""
