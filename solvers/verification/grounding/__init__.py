"""The `grounded` check: a program must derive its answer from the problem's numbers, not hardcode a guess."""
