"""The SymPy backend, for algebra and exact arithmetic. It runs `job.py` in sandboxed processes."""

from solvers.backends.base import Backend
from solvers.backends.sympy import translation
from solvers.confinement.warm_pool import WarmPool
from solvers.proof import ConstraintSet, ProofTrace, iter_leaves

_pool = WarmPool("solvers.backends.sympy.job", {"sympy": "sympy", "mpmath": "mpmath"})


class SympyBackend(Backend):
    """Evaluates a SymPy expression or script by interpreting its syntax tree, never by executing it."""

    name = "sympy"
    language = "sympy"
    aliases = ("python",)
    endings = (".py", ".sympy")
    packages = ("sympy",)
    guide = (
        "SymPy: assignments, then one last expression that gives the answer, such as "
        'solve([Eq(p + q, 31), Eq(p, q + 5)], [p, q]). No loops or definitions. "objective" is null.'
    )
    write_equations = staticmethod(translation.write_equations)
    read_statements = staticmethod(translation.extract_statements)
    find_numerals = staticmethod(translation.find_numerals)

    def evaluates_to_false(self, constraints: ConstraintSet, proof: ProofTrace) -> bool:
        return any(leaf is False for leaf in iter_leaves(proof.model))

    async def search(self, constraints: ConstraintSet, timeout_seconds: float) -> ProofTrace:
        return await _pool.solve(constraints, timeout_seconds)
