"""Checks on an answer beyond the solver's own proof.

A solver shows only that its values satisfy the program, and a model wrote that program. So `grounding` checks
that the program derives its answer from the problem, and `agreement` that independent derivations reach the
same answer. `solvers.answer_text` checks that the final text states that answer.
"""
