"""The Z3 backend, for SMT-LIB scripts. `job.py` does the work, in a pool of sandboxed processes."""

from solvers.backends.base import Backend
from solvers.backends.z3 import translation
from solvers.confinement.warm_pool import WarmPool
from solvers.proof import ConstraintSet, ProofTrace, iter_leaves

_pool = WarmPool("solvers.backends.z3.job", {"z3": "z3-solver"})


class Z3Backend(Backend):
    """Solves an SMT-LIB script at its last `check-sat`, applying any `maximize` and `minimize` commands."""

    name = "z3"
    language = "smtlib"
    aliases = ("smt", "smt2", "smtlib2", "smtlibv2")
    endings = (".smt2", ".smt")
    packages = ("z3-solver",)
    guide = (
        "SMT-LIB 2 for Z3. Declare each unknown with declare-const (Int, Real, Bool or a datatype) and "
        'assert each fact. Use (maximize ...) or (minimize ...) for an optimum. "objective" is null.'
    )
    write_equations = staticmethod(translation.write_equations)
    read_statements = staticmethod(translation.extract_statements)
    find_numerals = staticmethod(translation.find_numerals)
    restrict = staticmethod(translation.restrict_values)

    def evaluates_to_false(self, constraints: ConstraintSet, proof: ProofTrace) -> bool:
        return "assert" not in constraints.source and any(leaf is False for leaf in iter_leaves(proof.model))

    async def search(self, constraints: ConstraintSet, timeout_seconds: float) -> ProofTrace:
        return await _pool.solve(constraints, timeout_seconds)
