"""Formalise a problem, solve it, and check the answer."""

# The imports are lazy because the confined solver processes import this package too.
lazy from solvers.agent import NeuroSymbolicAgent
lazy from solvers.backends import Backend, MiniZincBackend, PrologBackend, SympyBackend, Z3Backend
lazy from solvers.formalization.extractor import ConstraintExtractor
lazy from solvers.proof import ConstraintSet, ProofTrace
lazy from solvers.result import NeuroSymbolicResult, VerificationFailure
lazy from solvers.rulebooks.decision import Decision
lazy from solvers.rulebooks.rulebook import Rulebook
lazy from solvers.rulebooks.rules import RulebookError
lazy from solvers.tools.verified import VerifiedTool, verified_tool

__all__ = [
    "Backend",
    "ConstraintExtractor",
    "ConstraintSet",
    "Decision",
    "MiniZincBackend",
    "NeuroSymbolicAgent",
    "NeuroSymbolicResult",
    "PrologBackend",
    "ProofTrace",
    "Rulebook",
    "RulebookError",
    "SympyBackend",
    "VerificationFailure",
    "VerifiedTool",
    "Z3Backend",
    "verified_tool",
]
