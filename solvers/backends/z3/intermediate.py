"""Finds the constants that an answer may omit, when a script does not say which values it asks for.

It orders the constants topologically by their defining equations. One that is an input to a later constant is
a given or an intermediate result.
"""

from solvers.backends.z3.parser import Term, iter_subterms
from solvers.backends.z3.script import SmtQuery


def find_intermediate_names(query: SmtQuery, names: list[str]) -> list[str]:
    """Return the members of `names` that `query` uses as inputs to another member."""
    statements: list[Term] = [
        ("=", command.arguments[0], command.arguments[-1])
        for command in query.get_commands("define-fun", "define-const")
    ]
    pending = [command.arguments[0] for command in reversed(query.get_commands("assert"))]
    while pending:
        term = pending.pop()
        if term[:1] == ("and",):
            pending += reversed(term[1:])
        elif term[:1] == ("!",):
            pending.append(term[1])
        else:
            statements.append(term)
    candidate_names = set(names)

    def collect_names(term: Term) -> set[str]:
        return {
            subterm
            for subterm in iter_subterms(term)
            if isinstance(subterm, str) and subterm in candidate_names
        }

    definitions = [
        (name, collect_names(formula))
        for term in statements
        if len(term) == 3 and term[0] == "="
        for name, formula in ((term[1], term[2]), (term[2], term[1]))
        if isinstance(name, str) and name in candidate_names
    ]
    ranks: dict[str, int] = {}
    while ready_names := {
        name for name, inputs in definitions if name not in ranks and inputs <= ranks.keys()
    }:
        ranks |= dict.fromkeys(ready_names, len(ranks))
    input_names: set[str] = set()
    for statement_names in map(collect_names, statements):
        max_rank = max((ranks.get(name, len(names)) for name in statement_names), default=0)
        input_names |= {name for name in statement_names if ranks.get(name, max_rank) < max_rank}
    return [name for name in names if name in input_names]
