"""The agent loop and its parts: the evaluator, the host's hooks, and the calls of models and tools."""
