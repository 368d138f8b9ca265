% Redefines the comparison of sets for Gecode. MiniZinc orders sets lexicographically by their sorted members,
% but the built-in constraints of Gecode use another order. toolchain.py compiles this file with the model.

predicate synapse_set_lt(var set of int: x, var set of int: y) =
  let { set of int: members = ub(x) union ub(y) } in
  exists (first_difference in members) (
    forall (i in members where i < first_difference) (i in x <-> i in y) /\
    (first_difference in x xor first_difference in y) /\
    if first_difference in x
    then exists (i in members where i > first_difference) (i in y)
    else not exists (i in members where i > first_difference) (i in x)
    endif);

predicate set_lt(var set of int: x, var set of int: y) = synapse_set_lt(x, y);
predicate set_le(var set of int: x, var set of int: y) = not synapse_set_lt(y, x);
predicate set_lt_reif(var set of int: x, var set of int: y, var bool: r) = (r <-> synapse_set_lt(x, y));
predicate set_le_reif(var set of int: x, var set of int: y, var bool: r) = (r <-> not synapse_set_lt(y, x));
