"""Encodes JSON values, JSON Schemas and conditions for the Z3 SMT solver.

The workflow checker and rulebooks use it like this:

    formula = Formula()
    hours = SymbolicVariable(formula, SchemaView.from_schema(schema))
    facts = SymbolicObject({"hours": hours, "months": encode_constant(14)})
    tree = parse_expression("hours > months * 100").tree
    is_defined, is_true = ExpressionEncoder(formula, facts).encode_condition(tree)
    query = all_of(encode_schema(formula, hours, schema), is_defined, is_true)
    prover = Prover(formula)  # The only class that imports Z3.
    if prover.is_satisfiable(query):
        example = concretize(hours, next(prover.find_assignments(query)))

The encoding is an over-approximation: whatever Z3 cannot express is left unconstrained. So an unsatisfiable
query is a proof, but an example is valid only after the interpreter has confirmed it.
"""
