"""A tree-walking interpreter for the subset of Python that SymPy programs use.

It builds SymPy objects from the syntax tree and calls only what `allowlist.py` lists. Nothing is passed to
`eval`, and no string is passed to SymPy to parse, because SymPy would evaluate it as Python. It also records
the evidence that `job.py` needs for the proof's checks. The error messages are sent to the model as feedback.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import sympy

from neuron_core.error_text import format_suggestion
from solvers.backends.sympy import allowlist, equation_solver
from solvers.backends.sympy.discarded_solutions import ListPosition, SelectionTracker
from solvers.backends.sympy.parser import ALLOWED_MODULES
from solvers.backends.sympy.recheck import RECHECKED_FUNCTIONS, is_zero, recheck_result
from solvers.errors import ProgramRejectedError

_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.MatMult: operator.matmul},
    **{ast.Div: operator.truediv, ast.FloorDiv: lambda a, b: sympy.floor(a / b), ast.Mod: sympy.Mod},
    **{ast.Pow: allowlist.compute_power, ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Not: sympy.Not},
    **{ast.And: sympy.And, ast.BitAnd: sympy.And, ast.Or: sympy.Or, ast.BitOr: sympy.Or},
    **{ast.Eq: sympy.Eq, ast.NotEq: sympy.Ne, ast.Lt: sympy.Lt, ast.LtE: sympy.Le},
    **{ast.Gt: sympy.Gt, ast.GtE: sympy.Ge},
}
_CALLABLE_NAMES = {*allowlist.FUNCTIONS, *allowlist.SOLVER_FUNCTIONS, "Symbol", "symbols", "print", "pprint"}
_DIVISION_NAMES = {"Div", "FloorDiv", "Mod", "Rational", "Fraction", "divmod"}
_UNEVALUATED_FORMS = {"Sum": "summation", "Product": "product", "Integral": "integrate", "Derivative": "diff"}
_DIVISION_BY_ZERO_MESSAGE = "this divides by zero, or is otherwise undefined."


class Interpreter:
    """Executes one program, and records what it computed.

    Attributes:
        variables: The program's variables, by name.
        outputs: The (node, value) pairs that the program printed or evaluated as statements, or else its last
            assignment.
        solve_results: The result of each call of a solver function.
        recheck_results: The name and the verdict of each call that was rechecked. None means undecided.
        divisors: The symbolic divisors. They are recorded because SymPy immediately simplifies x/x to 1.
        partial_functions: The symbolic square roots and logarithms. They are recorded because SymPy also
            simplifies sqrt(x)**2 to x.
        selections: The items that the program selected from lists of solutions.
        called_functions: The names of the functions and methods that were called.
        unread_names: The variables that were not read after their last assignment.
    """

    def __init__(self) -> None:
        self.variables: dict[str, Any] = {}
        self.outputs: list[tuple[ast.expr, Any]] = []
        self.solve_results: list[equation_solver.SolveResult] = []
        self.recheck_results: list[tuple[str, bool | None]] = []
        self.divisors: set[Any] = set()
        self.partial_functions: set[Any] = set()
        self.selections = SelectionTracker()
        self.called_functions: set[str] = set()
        self.unread_names: set[str] = set()
        self._symbols: dict[str, Any] = {}
        self._modules = {*ALLOWED_MODULES, "sp", "S"}
        self._aliases: dict[str, str] = {}

    def execute_module(self, tree: ast.Module) -> None:
        """Execute the statements of `tree`, which `parse_program` has validated, and fill in `outputs`.

        Raises:
            ProgramRejectedError: A statement is invalid, is not allowed, or divides by zero.
            UnsatisfiableError: A call of `solve` provably has no solution.
            UndecidedError: SymPy cannot compute a result.
        """
        last_assignment: list[tuple[ast.expr, Any]] = []
        for statement in tree.body:
            try:
                last_assignment = self._execute_statement(statement) or last_assignment
            except ZeroDivisionError:
                raise ProgramRejectedError(f"line {statement.lineno}: {_DIVISION_BY_ZERO_MESSAGE}") from None
            except NotImplementedError as error:
                raise equation_solver.UndecidedError(
                    f"SymPy has no method for this: {str(error).strip()[:300]}"
                ) from None
            except ProgramRejectedError as rejection:
                raise ProgramRejectedError(f"line {statement.lineno}: {rejection}") from None
            except (TypeError, ValueError, LookupError, AttributeError) as error:
                raise ProgramRejectedError(
                    f"line {statement.lineno}: {type(error).__name__}: {str(error).strip()[:300]}"
                ) from None
        self.outputs = self.outputs or last_assignment

    def _execute_statement(self, statement: ast.stmt) -> list[tuple[ast.expr, Any]]:
        """Execute `statement`. Return any assignment, which is the output if nothing is printed."""
        match statement:
            case ast.Import(names):
                self._modules |= {alias.asname or alias.name for alias in names}
            case ast.ImportFrom(names=names):
                self._aliases |= {alias.asname: alias.name for alias in names if alias.asname}
            case ast.Assign(targets, node):
                value = self.evaluate_node(node)
                for target in targets:
                    self._bind_target(target, value)
                if not (
                    isinstance(node, ast.Call) and self._get_function_name(node.func) in ("Symbol", "symbols")
                ):
                    return [(targets[0], value)]
            case ast.AugAssign(ast.Name() as target, operation, node):
                self._bind_target(target, self.evaluate_node(ast.BinOp(target, operation, node)))
                return [(target, self.evaluate_node(target))]
            case ast.Expr(ast.Call() as call) if self._get_function_name(call.func) in ("print", "pprint"):
                for argument in call.args:
                    self._record_output(argument)
            case ast.Expr(node):
                self._record_output(node)
            case _:
                raise ProgramRejectedError("only names can be assigned to.")
        return []

    def _record_output(self, node: ast.expr) -> None:
        if isinstance(node, ast.JoinedStr):
            for part in node.values:
                if isinstance(part, ast.FormattedValue):
                    self._record_output(part.value)
        elif not isinstance(value := self.evaluate_node(node), str):
            self.outputs.append((node, value))

    def _bind_target(self, target: ast.expr, value: Any, origin: ListPosition | None = None) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = value
            self.unread_names.add(target.id)
            self.selections.record_binding(target.id, origin)
        elif isinstance(target, ast.Tuple | ast.List):
            for index, (element_target, item) in enumerate(zip(target.elts, value, strict=True)):
                self._bind_target(element_target, item, self.selections.find_position(value, index) or origin)
        else:
            raise ProgramRejectedError("only names can be assigned to. Write an equation as Eq(left, right).")

    def evaluate_node(self, node: ast.expr) -> Any:
        """Return the value of the expression `node`. Raises `ProgramRejectedError` if it is not allowed."""
        match node:
            case ast.Constant(constant):
                return _convert_to_exact(constant)
            case ast.Name(name):
                return self._resolve_name(name)
            case ast.List([ast.Starred(iterable)]):
                return allowlist.FUNCTIONS["list"](self.evaluate_node(iterable))
            case ast.List(items):
                return self._evaluate_nodes(items)
            case ast.Tuple(items):
                return tuple(self._evaluate_nodes(items))
            case ast.Dict(keys, values) if None not in keys:
                return dict(
                    zip(
                        self._evaluate_nodes([key for key in keys if key]),
                        self._evaluate_nodes(values),
                        strict=True,
                    )
                )
            case ast.BinOp(left, operation, right):
                operands = self._evaluate_nodes([left, right])
                self._track_operation_divisor(type(operation).__name__, operands)
                return self.selections.track_derived_list(
                    _apply_function(_OPERATORS[type(operation)], operands), *operands
                )
            case ast.UnaryOp(unary_operator, operand):
                return _apply_function(_OPERATORS[type(unary_operator)], [self.evaluate_node(operand)])
            case ast.BoolOp(connective, operand_nodes):
                return _apply_function(_OPERATORS[type(connective)], self._evaluate_nodes(operand_nodes))
            case ast.Compare(left, relations, comparators):
                sides = self._evaluate_nodes([left, *comparators])
                pairs = enumerate(relations)
                return sympy.And(
                    *[
                        _apply_function(_OPERATORS[type(relation)], sides[offset : offset + 2])
                        for offset, relation in pairs
                    ]
                )
            case ast.IfExp(test, then, otherwise):
                return self.evaluate_node(then if self._evaluate_condition(test) else otherwise)
            case ast.ListComp(item, generators) | ast.GeneratorExp(item, generators):
                outer_variables, sources = dict(self.variables), list[Any]()
                elements = [
                    self.evaluate_node(item) for _ in self._iterate_comprehension(generators, sources)
                ]
                self.variables = outer_variables
                self.selections.track_derived_list(elements, *sources)
                if any(generator.ifs for generator in generators):
                    # A filtered comprehension usually iterates in ascending order, so selecting by index is
                    # selecting by size.
                    self.selections.track_list(elements, is_ordered_by_size=True, is_search=True)
                return elements
            case ast.Subscript(container, index):
                return self._evaluate_subscript(self.evaluate_node(container), index)
            case ast.Attribute(owner, name):
                if self._is_module(owner) and name in allowlist.QUALIFIED_CONSTANTS:
                    return allowlist.QUALIFIED_CONSTANTS[name]
                if name not in allowlist.ATTRIBUTES:
                    raise ProgramRejectedError(f'the attribute "{name}" is not allowed.')
                return _apply_function(operator.attrgetter(name), [self.evaluate_node(owner)])
            case ast.Call():
                return self._evaluate_call(node)
        raise ProgramRejectedError(f"{ast.unparse(node)[:60]} is not allowed here.")

    def _resolve_name(self, name: str) -> Any:
        """Return the variable, declared symbol or constant called `name`, or else a new symbol."""
        self.unread_names.discard(name)
        self.selections.record_read(name)
        for scope in (self.variables, self._symbols, allowlist.CONSTANTS):
            if name in scope:
                return scope[name]
        return sympy.Symbol(name)

    def _evaluate_nodes(self, nodes: list[ast.expr]) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            items += (
                self.evaluate_node(node.value)
                if isinstance(node, ast.Starred)
                else [self.evaluate_node(node)]
            )
        return items

    def _track_operation_divisor(self, operation: str, operands: list[Any]) -> None:
        if len(operands) == 2 and operation in _DIVISION_NAMES:
            self._record_divisor(operands[1])
        elif len(operands) == 2 and operation.lower() == "pow" and getattr(operands[1], "is_negative", False):
            self._record_divisor(operands[0])

    def _record_divisor(self, divisor: Any) -> None:
        """Record a symbolic `divisor`, or raise ZeroDivisionError if it is the constant zero."""
        if isinstance(divisor, sympy.Expr):
            if divisor.free_symbols:
                self.divisors.add(divisor)
            elif divisor.is_finite and is_zero(divisor):
                raise ZeroDivisionError

    def _evaluate_condition(self, test: ast.expr) -> bool:
        verdict = self.evaluate_node(test)
        if getattr(verdict, "free_symbols", None):
            raise ProgramRejectedError(f"cannot tell whether {ast.unparse(test)[:60]} holds.")
        return bool(verdict)

    def _iterate_comprehension(
        self, generators: list[ast.comprehension], sources: list[Any]
    ) -> Iterator[None]:
        """Bind the loop variables and yield once per iteration. Append each iterated value to `sources`."""
        if not generators:
            yield
            return
        sources.append(self.evaluate_node(generators[0].iter))
        for item in sources[-1]:
            self._bind_target(generators[0].target, item)
            if all(map(self._evaluate_condition, generators[0].ifs)):
                yield from self._iterate_comprehension(generators[1:], sources)

    def _evaluate_subscript(self, container: Any, index: ast.expr) -> Any:
        key: Any
        if isinstance(index, ast.Slice):
            key = slice(
                *[
                    bound and allowlist.require_integer(self.evaluate_node(bound))
                    for bound in (index.lower, index.upper, index.step)
                ]
            )
        else:
            key = self.evaluate_node(index)
        if isinstance(container, dict):
            return container[
                self._resolve_name(key) if isinstance(key, str) and key not in container else key
            ]
        item = _apply_function(operator.getitem, [container, key])
        self.selections.record_subscript(container, key)
        return self.selections.track_derived_list(item, container) if isinstance(key, slice) else item

    def find_solve_result(self, value: Any) -> equation_solver.SolveResult | None:
        """Return the result of the `solve` call that returned the very object `value`, or None."""
        return next((result for result in self.solve_results if result.value is value), None)

    def _is_module(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Attribute):
            return node.attr == "S" and self._is_module(node.value)
        return isinstance(node, ast.Name) and node.id in self._modules and node.id not in self.variables

    def _get_function_name(self, node: ast.expr) -> str | None:
        if isinstance(node, ast.Name):
            return self._aliases.get(node.id, node.id)
        return node.attr if isinstance(node, ast.Attribute) and self._is_module(node.value) else None

    def _evaluate_call(self, call: ast.Call) -> Any:
        name = self._get_function_name(call.func)
        if name is None and not isinstance(call.func, ast.Attribute):
            raise ProgramRejectedError(
                "only named functions can be called. Write each product with *, as in 2*(x + 1)."
            )
        if name is not None and (name not in _CALLABLE_NAMES or "print" in name):
            raise ProgramRejectedError(
                f'the function "{name}" is not allowed.{format_suggestion(name, _CALLABLE_NAMES, cutoff=0.8)}'
            )
        arguments = self._evaluate_nodes(call.args)
        options = {keyword.arg or "**": self.evaluate_node(keyword.value) for keyword in call.keywords}
        if name in ("Symbol", "symbols"):
            return self._declare_symbols(name, arguments, options)
        if unknown_keywords := options.keys() - allowlist.KEYWORDS:
            raise ProgramRejectedError(
                f'the keyword "{min(unknown_keywords)}" is not allowed. Write an equation as Eq(left, right).'
            )
        if name is None:
            assert isinstance(call.func, ast.Attribute)
            return self._call_method(self.evaluate_node(call.func.value), call.func.attr, arguments, options)
        self.called_functions.add(name)
        if name in allowlist.SOLVER_FUNCTIONS:
            return self.call_solver(name, arguments, options)
        if name in allowlist.NUMBER_CONSTRUCTORS:
            arguments = [allowlist.parse_rational(argument) for argument in arguments]
        self._track_operation_divisor(name, arguments)
        function = allowlist.FUNCTIONS[name]
        if name in ("limit", "Limit"):
            return self._evaluate_limit(arguments, options)
        if name in _UNEVALUATED_FORMS:
            unevaluated = _apply_function(function, arguments, options)
            return self._recheck_call(
                _UNEVALUATED_FORMS[name], arguments, _apply_function(unevaluated.doit, [])
            )
        result = _apply_function(function, arguments, options)
        if name.lower() in ("max", "min"):
            self.selections.record_extremum(arguments, result)
        elif name == "sorted":
            self.selections.track_list(result, is_ordered_by_size=True)
        return self._recheck_call(name, arguments, self.selections.track_derived_list(result, *arguments))

    def _evaluate_limit(self, arguments: list[Any], options: dict[str, Any]) -> Any:
        # The default is a two-sided limit. SymPy's default, the right side only, gives a value where no limit
        # exists.
        direction = arguments.pop() if len(arguments) == 4 else options.get("dir", "+-")
        if direction not in ("+", "-", "+-"):
            raise ProgramRejectedError('the direction of a limit is "+", "-" or "+-".')
        result = _apply_function(
            lambda *limit_arguments: sympy.limit(*limit_arguments, dir=direction), arguments
        )
        return self._recheck_call("limit", [*arguments, direction], result)

    def _recheck_call(self, name: str, arguments: list[Any], result: Any) -> Any:
        """Record the call's recheck or domain restriction, and return `result` with real odd roots."""
        if name in RECHECKED_FUNCTIONS:
            self.recheck_results.append((name, recheck_result(name, arguments, result)))
        elif name in ("sqrt", "log", "ln") and getattr(arguments[0], "free_symbols", None):
            self.partial_functions.add(result)
        return allowlist.make_odd_roots_real(result) if name in ("cbrt", "root", "subs") else result

    def _call_method(self, owner: Any, name: str, arguments: list[Any], options: dict[str, Any]) -> Any:
        self.called_functions.add(name)
        if name in ("evalf", "n"):
            return _apply_function(allowlist.evaluate_exactly, [owner])
        if isinstance(owner, dict) and name in ("keys", "values", "items"):
            return list(getattr(owner, name)())
        if name not in allowlist.METHODS or not isinstance(owner, sympy.Basic | sympy.MatrixBase):
            raise ProgramRejectedError(f'the method "{name}" is not allowed here.')
        if name == "limit":
            return self._evaluate_limit([owner, *arguments], options)
        if name == "subs":
            pairs = [arguments] if len(arguments) == 2 else arguments[0]
            pairs = pairs.items() if isinstance(pairs, dict) else pairs
            arguments = [
                [
                    (self._resolve_name(target) if isinstance(target, str) else target, replacement)
                    for target, replacement in pairs
                ]
            ]
            # Numbers are substituted simultaneously. Sequentially, x/y at x = 0, y = 0 would give 0.
            are_all_numbers = all(getattr(replacement, "is_number", False) for _, replacement in arguments[0])
            options = {"simultaneous": are_all_numbers}
            for divisor in list(self.divisors):
                self._record_divisor(_apply_function(divisor.subs, arguments, options))
        return self._recheck_call(
            name, [owner, *arguments], _apply_function(getattr(owner, name), arguments, options)
        )

    def _declare_symbols(self, function: str, arguments: list[Any], options: dict[str, Any]) -> Any:
        names = arguments[0] if len(arguments) == 1 else None
        name_pattern = r"[^\W\d]\w*" if function == "Symbol" else r"\s*[^\W\d][\w\s,:]*"
        if not isinstance(names, str) or not re.fullmatch(name_pattern, names):
            raise ProgramRejectedError(f"{function} takes plain names, as in Symbol('x') or symbols('x y').")
        if not all(
            key in allowlist.ASSUMPTIONS and isinstance(value, bool) for key, value in options.items()
        ):
            raise ProgramRejectedError(
                f"a symbol can only be {', '.join(sorted(allowlist.ASSUMPTIONS))}, as in real=True."
            )
        symbols = sympy.symbols(names, **options)
        self._symbols |= {symbol.name: symbol for symbol in sympy.flatten([symbols])}
        return symbols

    def call_solver(self, name: str, arguments: list[Any], options: dict[str, Any]) -> Any:
        """Solve `arguments` as the function `name` would, record the result, and return its value."""
        _reject_strings([arguments, options.get("domain")])
        domain = arguments.pop() if name == "solveset" and len(arguments) == 3 else options.get("domain")
        result = equation_solver.solve_equations(
            *arguments, as_dicts=options.get("dict") is True, domain=domain
        )
        if name != "solve" and isinstance(result.value, dict):
            result.value = [tuple(result.value.get(unknown, unknown) for unknown in result.unknowns)]
        self.solve_results.append(result)
        self.selections.track_list(result.value)
        self.recheck_results.append((name, result.is_rechecked))
        return result.value


def _reject_strings(value: Any) -> None:
    if isinstance(value, str):
        raise ProgramRejectedError("text is never evaluated. Write the expression without quotes.")
    if isinstance(value, list | tuple | dict):
        for item in value.items() if isinstance(value, dict) else value:
            _reject_strings(item)


def _apply_function(
    function: Callable[..., Any], arguments: list[Any], options: dict[str, Any] | None = None
) -> Any:
    """Call `function`, rejecting string arguments, and convert its result to exact SymPy values."""
    _reject_strings([arguments, list((options or {}).values())])
    return _convert_to_exact(function(*arguments, **(options or {})))


def _convert_to_exact(value: Any) -> Any:
    """Convert the Python numbers in `value` to SymPy numbers, so that later divisions are exact.

    Raises ZeroDivisionError for an undefined value. A list that needs no conversion keeps its identity.
    """
    if isinstance(value, bool | str):
        return value
    if isinstance(value, int | Fraction):
        return sympy.Rational(value)
    if isinstance(value, sympy.Basic | sympy.MatrixBase):
        if value.has(sympy.zoo, sympy.nan, sympy.AccumBounds):
            raise ZeroDivisionError
        return value
    if isinstance(value, dict):
        return {_convert_to_exact(key): _convert_to_exact(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Iterator):
        items = [_convert_to_exact(item) for item in value]
        is_unchanged = isinstance(value, list | tuple) and all(map(operator.is_, items, value, strict=False))
        return value if is_unchanged else items
    raise ProgramRejectedError("SymPy could not work this value out.")
