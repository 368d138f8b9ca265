% FlatZinc built-in constraints that Gecode lacks, defined in terms of those that it has. toolchain.py
% compiles this file together with every model that Gecode solves.

predicate int_pow(var int: x, var int: y, var int: z) =
  let {
    int: max_exponent = if has_bounds(y) then ub(y) else 1000 endif;
    int: min_exponent = if has_bounds(y) then lb(y) else -1 endif;
  } in assert(min_exponent >= 0 /\ max_exponent < 1000, "an exponent needs bounds between 0 and 999",
    if is_fixed(x) then
      z = [pow(fix(x), e) | e in 0..max_exponent][y + 1]
    else
      z = [product([x | i in 1..e]) | e in min_exponent..max_exponent][y - min_exponent + 1]
    endif);

predicate float_pow(var float: x, var float: y, var float: z) =
  if is_fixed(y) /\ lb(y) >= 0.0 /\ lb(y) = floor(lb(y)) then
    z = product([x | i in 1..floor(lb(y))])
  else
    assert(has_bounds(x) /\ lb(x) > 0.0, "a power of floats needs a base with bounds above 0",
      z = exp(y * ln(x)))
  endif;

predicate float_ne_reif(var float: a, var float: b, var bool: r) = (r <-> (a < b \/ a > b));

predicate array_float_element(var int: i, array [int] of float: elements, var float: x) =
  i in index_set(elements) /\ forall (k in index_set(elements)) (i = k -> x = elements[k]);

predicate array_var_float_element(var int: i, array [int] of var float: elements, var float: x) =
  i in index_set(elements) /\ forall (k in index_set(elements)) (i = k -> x = elements[k]);
