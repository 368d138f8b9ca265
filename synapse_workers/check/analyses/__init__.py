"""The analyses that produce the checker's findings, one module for each group of finding codes.

Most ask Z3 whether a term from `check.encoding` is satisfiable, through `proof_context.ProofContext`, which
confirms each counterexample with `check.replay` before it is reported.
"""
