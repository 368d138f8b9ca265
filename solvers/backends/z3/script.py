"""Interprets the commands of an SMT-LIB script, to reduce it to the single query at its last `check-sat`.

Commands are checked against an allowlist. `push`, `pop` and `reset` are applied here, and no option reaches
Z3. The error messages are sent to the model as feedback.
"""

import re
from dataclasses import dataclass, field

from neuron_core.error_text import format_suggestion
from solvers.backends.z3.dialect import rewrite_for_z3
from solvers.backends.z3.parser import Command, Term, format_term, iter_subterms, parse_commands
from solvers.errors import ProgramRejectedError

DECLARATION_COMMANDS = {
    *("declare-const", "declare-fun", "declare-sort", "declare-datatype", "declare-datatypes"),
    *("define-const", "define-fun", "define-sort", "define-fun-rec", "define-funs-rec"),
}
GOAL_COMMANDS = {"maximize", "minimize", "assert-soft"}
_CHECK_COMMANDS = {"check-sat", "check-sat-assuming", "check-sat-using"}
# These commands request what the proof always contains, or only describe the script.
_IGNORED_COMMANDS = {"get-model", "get-objectives", "get-unsat-core", "set-info", "set-logic"}
_PRINT_COMMANDS = {"echo", "get-assertions", "get-assignment", "get-info", "get-option", "get-proof"}
_PRINT_COMMANDS |= {"get-unsat-assumptions"}
_ALLOWED_COMMANDS = (
    DECLARATION_COMMANDS | GOAL_COMMANDS | _CHECK_COMMANDS | _IGNORED_COMMANDS | _PRINT_COMMANDS
)
_ALLOWED_COMMANDS |= {
    "assert",
    "eval",
    "exit",
    "get-value",
    "pop",
    "push",
    "reset",
    "reset-assertions",
    "set-option",
}


@dataclass
class SmtQuery:
    """The state of a script at its last `check-sat`.

    Attributes:
        commands: The declarations, assertions and goals that are in scope.
        requested_terms: The terms of `get-value` and `eval` commands.
        notes: A description of each part of the script that was not applied.
    """

    commands: list[Command] = field(default_factory=list)
    requested_terms: list[Term] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def get_commands(self, *names: str) -> list[Command]:
        """Return the commands whose name is in `names`, in script order."""
        return [command for command in self.commands if command.name in names]


def build_query(source: str, objective: str | None = None) -> SmtQuery:
    """Parse and interpret the script `source`.

    Args:
        source: The SMT-LIB script. A missing `check-sat` is implied at its end.
        objective: A goal such as "maximize x", a declared name to report, or a description, which is ignored.

    Raises:
        ProgramRejectedError: The script or the objective is invalid or not allowed.
    """
    interpreter = _ScriptInterpreter()
    for command in rewrite_for_z3(parse_commands(source)):
        interpreter.execute_command(command)
    query = interpreter.finish_query()
    if objective:
        _add_objective(query, objective)
    return query


class _ScriptInterpreter:
    """Simulates the SMT-LIB assertion stack.

    Attributes:
        assertion_stack: The declarations, assertions and goals in scope, each with its push depth.
        depth: The current push depth.
        query: The query as of the last check command.
        last_check: That command, if there has been one.
        first_unchecked: The first assertion or goal after it, if any.
    """

    def __init__(self) -> None:
        self.assertion_stack: list[tuple[int, Command]] = []
        self.depth = 0
        self.has_global_declarations = self.has_exited = False
        self.query = SmtQuery()
        self.last_check: Command | None = None
        self.first_unchecked: Command | None = None

    def execute_command(self, command: Command) -> None:
        """Validate `command`, and apply it to the stack or the query."""
        _validate_command(command)
        name, arguments, query = command.name, command.arguments, self.query
        if self.has_exited and name in {"assert", *GOAL_COMMANDS, *_CHECK_COMMANDS}:
            raise ProgramRejectedError(
                f"line {command.line}: ({name} ...) comes after (exit). Remove the (exit)."
            )
        if name in DECLARATION_COMMANDS:
            self.assertion_stack.append((0 if self.has_global_declarations else self.depth, command))
            if self.last_check and all(
                existing.arguments[:1] != arguments[:1] for existing in query.commands
            ):
                query.commands.append(command)
        elif name == "assert" or name in GOAL_COMMANDS:
            self.assertion_stack.append((self.depth, command))
            self.first_unchecked = self.first_unchecked or command
        elif name in _CHECK_COMMANDS:
            self._execute_check(command)
        elif name in ("push", "pop"):
            self._change_scope(command)
        elif name in ("reset", "reset-assertions"):
            # Z3 keeps the outermost declarations after reset-assertions, and scripts rely on that.
            retained_names = DECLARATION_COMMANDS if name == "reset-assertions" else set()
            self.assertion_stack = [
                (0, active_command)
                for depth, active_command in self.assertion_stack
                if depth == 0 and active_command.name in retained_names
            ]
            self.depth = 0
        elif name in ("get-value", "eval"):
            query.requested_terms += (
                arguments[0] if name == "get-value" and _is_single_list(arguments) else arguments[:1]
            )
        elif name == "set-option":
            self._set_option(command)
        elif name in _PRINT_COMMANDS:
            query.notes.append(f"line {command.line}: {name} prints nothing here.")
        self.has_exited |= name == "exit"

    def _execute_check(self, command: Command) -> None:
        if self.last_check:
            self.query.notes.append(f"line {self.last_check.line}: not run, as the last check-sat decides.")
            self.query.requested_terms = []
        assumptions = () if command.name == "check-sat-using" else command.arguments
        if command.name == "check-sat-assuming":
            if not _is_single_list(assumptions):
                raise ProgramRejectedError(
                    f"line {command.line}: check-sat-assuming takes one list of assumptions."
                )
            assumptions = tuple(assumptions[0])
        self.query.commands = [active_command for _, active_command in self.assertion_stack]
        self.query.commands += [Command("assert", (term,), command.line) for term in assumptions]
        self.last_check, self.first_unchecked = command, None

    def _change_scope(self, command: Command) -> None:
        count = " ".join(map(format_term, command.arguments)) or "1"
        if not re.fullmatch("[0-9]{1,9}", count):
            raise ProgramRejectedError(f"line {command.line}: {command.name} takes a whole number.")
        self.depth += int(count) if command.name == "push" else -int(count)
        if self.depth < 0:
            raise ProgramRejectedError(f"line {command.line}: this pop has no matching push.")
        while (
            self.assertion_stack
            and not self.has_global_declarations
            and self.assertion_stack[-1][0] > self.depth
        ):
            self.assertion_stack.pop()
        if self.has_global_declarations:
            self.assertion_stack = [
                (depth, active_command)
                for depth, active_command in self.assertion_stack
                if depth <= self.depth
            ]

    def _set_option(self, command: Command) -> None:
        """Handle `set-option`. Reject an option that could name a file or change the answer."""
        setting = " ".join(map(format_term, command.arguments))
        option, _, value = setting.partition(" ")
        is_harmless = re.fullmatch(r":[\w.-]+ [\w.-]+", setting) and not re.search(
            "channel|file|dump", option
        )
        if not is_harmless or (option == ":opt.priority" and value != "lex"):
            raise ProgramRejectedError(
                f"line {command.line}: the option {option[:60]} is not allowed. Remove it."
            )
        if option in (":global-declarations", ":global-decls"):
            self.has_global_declarations = value == "true"
        elif option not in (":produce-models", ":produce-unsat-cores", ":opt.priority"):
            self.query.notes.append(f"line {command.line}: the option {option} is not applied.")

    def finish_query(self) -> SmtQuery:
        """Return the query. Reject an assertion or a goal after the last check command."""
        if self.last_check is None:
            self._execute_check(Command("check-sat", (), 0))
        elif unchecked := self.first_unchecked:
            raise ProgramRejectedError(
                f"line {unchecked.line}: ({unchecked.name} ...) comes after the last (check-sat), "
                "so it would have no effect. Move (check-sat) to the end."
            )
        return self.query


def _is_single_list(arguments: tuple[Term, ...]) -> bool:
    return len(arguments) == 1 and not isinstance(arguments[0], str)


def _validate_command(command: Command) -> None:
    name, arguments, location = command.name, command.arguments, f"line {command.line}"
    if name not in _ALLOWED_COMMANDS:
        hint = (
            format_suggestion(name, _ALLOWED_COMMANDS, cutoff=0.75)
            or " Use declarations, assert and check-sat."
        )
        raise ProgramRejectedError(f'{location}: "{name[:40]}" is not an allowed command.{hint}')
    takes_one_term = name in ("assert", "maximize", "minimize")
    if (takes_one_term and len(arguments) != 1) or (
        name in {*DECLARATION_COMMANDS, *GOAL_COMMANDS} and not arguments
    ):
        raise ProgramRejectedError(
            f"{location}: {name} has the wrong number of arguments. Check its parentheses."
        )
    if name == "get-value" and not _is_single_list(arguments):
        raise ProgramRejectedError(f"{location}: get-value takes one list, as in (get-value (x y)).")
    # Z3 continues after a syntax error, and could then execute a nested term as a command.
    for subterm in iter_subterms(arguments):
        if subterm[:1] == ("set-option",) or (
            subterm[:1] == ("include",) and format_term(subterm[-1]).startswith('"')
        ):
            raise ProgramRejectedError(f"{location}: {subterm[0]} is not allowed inside another command.")


def _add_objective(query: SmtQuery, objective: str) -> None:
    """Add `objective` to `query` as a requested term, as a goal, or as a note that it was ignored."""
    declared_names = [command.arguments[0] for command in query.get_commands(*DECLARATION_COMMANDS)]
    goal_match = re.fullmatch(
        r"(max|min)(?:imi[sz]e|imum)?\b:?(.*)", objective.lstrip("( "), re.I | re.DOTALL
    )
    if objective in declared_names:
        query.requested_terms.append(objective)
    elif goal_match and not query.get_commands(*GOAL_COMMANDS):
        text = f"({goal_match[1].lower()}imize {goal_match[2]}" + ("" if objective.startswith("(") else ")")
        try:
            commands = parse_commands(text)
            for command in commands:
                _validate_command(command)
        except ProgramRejectedError:
            commands = []
        if not commands or any(command.name not in GOAL_COMMANDS for command in commands):
            raise ProgramRejectedError("The objective is not SMT-LIB. Write it as in (maximize (+ x y)).")
        query.commands += commands
    elif goal_match and {command.name[:3] for command in query.get_commands(*GOAL_COMMANDS)} <= {
        "max",
        "min",
    } - {goal_match[1].lower()}:
        raise ProgramRejectedError(
            "The objective and the source optimise in opposite directions. Keep only one."
        )
    else:
        query.notes.append("The objective was read as a description: only the source was solved.")
