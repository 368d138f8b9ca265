"""Decision tables: their model, cell syntax, compilation to expressions, and coverage."""
