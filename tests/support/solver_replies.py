"""A fake model with scripted replies, and builders for the replies that formalize a problem."""

import asyncio
import json

from solvers import NeuroSymbolicAgent, Z3Backend

XY_PROBLEM = "Find integers x and y with x + y = 10 and x - y = 4."


class ScriptedGenerator:
    """A model that has only `generate`, and returns `replies` in order.

    The last reply repeats, and a reply that is an exception is raised. `prompts` records each prompt.
    """

    def __init__(self, *replies):
        self.replies = replies
        self.prompts = []

    async def generate(self, prompt):
        reply = self.replies[min(len(self.prompts), len(self.replies) - 1)]
        self.prompts.append(prompt)
        if isinstance(reply, BaseException):
            raise reply
        return reply


def build_program_reply(source, language="smtlib", objective=None, **extra_fields):
    """Return a JSON reply that contains the program `source`."""
    return json.dumps({"language": language, "source": source, "objective": objective, **extra_fields})


def build_integer_reply(names, *assertions, **extra_fields):
    """Return an SMT-LIB reply that declares the space-separated `names` as integers, and asserts
    `assertions`.
    """
    declarations = [f"(declare-const {name} Int)" for name in names.split()]
    return build_program_reply(
        "\n".join([*declarations, *(f"(assert {assertion})" for assertion in assertions)]), **extra_fields
    )


def build_equations_reply(*equations, answer):
    """Return a JSON reply with plain `equations` that asks for the comma-separated `answer`."""
    return json.dumps({"equations": equations, "answer": answer.split(",")})


XY_PROGRAM = build_integer_reply("x y", "(= (+ x y) 10)", "(= (- x y) 4)")


def solve_problem(llm, problem=XY_PROBLEM, verifier=None, **options):
    """Solve `problem` synchronously with a `NeuroSymbolicAgent` that is configured with `options`."""
    # The timeout is generous, so that a loaded machine does not change a verdict.
    options.setdefault("timeout_seconds", 60)
    return asyncio.run(
        NeuroSymbolicAgent(llm=llm, verifier=verifier or Z3Backend(), **options).solve(problem)
    )
