"""Times the static checker on generated workflows of about 200 roles: python benchmarks/check.py

Each `build_*` function for a workflow shape returns its roles and its routes.
"""

import time
from typing import Any

from synapse_workers.check import check_workflow
from synapse_workers.workflow.definition import Workflow

type Roles = dict[str, dict[str, Any]]
PASSTHROUGH_ROLE = {"rules": [{"outcome": "done"}]}
SCORING_ROLE = {"call": "m:f", "output": {"score": "number"}, "carry": True}


def make_gate(yes_condition: str, no_condition: str | None) -> dict[str, Any]:
    """Return a role with the outcomes "yes" and "no". A `no_condition` of None matches everything else."""
    return {"rules": [{"when": yes_condition, "outcome": "yes"}, {"when": no_condition, "outcome": "no"}]}


def build_ladder(exit_condition: str, continue_condition: str) -> tuple[Roles, list[str]]:
    """Chain 199 gates, so that each proof depends on every earlier gate.

    Each gate ends the run on `exit_condition` and continues on `continue_condition`, both formatted with its
    index.
    """
    roles = {
        f"r{index}": make_gate(exit_condition.format(index), continue_condition.format(index))
        for index in range(199)
    } | {"r199": PASSTHROUGH_ROLE}
    routes = [
        route
        for index in range(199)
        for route in (f"r{index} -> complete [when=yes]", f"r{index} -> r{index + 1} [when=no]")
    ]
    return roles, [*routes, "r199 -> complete"]


def build_diamonds(branch: dict[str, Any], field: str) -> tuple[Roles, list[str]]:
    """Chain 66 branches on `field`, each with the role `branch` on one side, for 2**66 paths."""
    roles: Roles = {"g66": PASSTHROUGH_ROLE}
    routes = ["g66 -> complete"]
    for index in range(66):
        roles |= {
            f"g{index}": make_gate(f"{field} > {index}", f"{field} <= {index}"),
            f"a{index}": branch,
            f"b{index}": PASSTHROUGH_ROLE,
        }
        routes += [
            f"g{index} -> a{index} [when=yes]",
            f"g{index} -> b{index} [when=no]",
            f"a{index} -> g{index + 1}",
            f"b{index} -> g{index + 1}",
        ]
    return roles, routes


def build_windows() -> tuple[Roles, list[str]]:
    """Chain 50 fan-outs to two roles, each joined by an aggregation window."""
    roles: Roles = {"g50": PASSTHROUGH_ROLE}
    routes = ["g50 -> complete"]
    for index in range(50):
        roles[f"g{index}"] = make_gate(
            f"a{index - 1}.score > b{index - 1}.score" if index else "score > 0", None
        )
        roles |= {
            f"a{index}": {**SCORING_ROLE, "carry": False},
            f"b{index}": {**SCORING_ROLE, "carry": False},
            f"w{index}": {"aggregate": {}},
        }
        routes += [
            f"g{index} -> a{index}",
            f"g{index} -> b{index}",
            f"a{index} -> w{index}",
            f"b{index} -> w{index}",
            f"w{index} -> g{index + 1}",
        ]
    return roles, routes


def build_cycle() -> tuple[Roles, list[str]]:
    """Add a bounded cycle from the last gate of the diamonds to the first."""
    roles, routes = build_diamonds(SCORING_ROLE, "score")
    roles["g66"] = {**make_gate("score > 100", "score <= 100"), "max_visits": 3}
    return roles, [*routes[1:], "start -> g0", "g66 -> complete [when=yes]", "g66 -> g0 [when=no]"]


def build_approval_stages() -> tuple[Roles, list[str]]:
    """Chain 33 stages, each with a model role, a scoring function and an approval for large amounts."""
    model_role = {"prompt": "Read.", "sees": ["kind"], "output": {"label": "string"}, "carry": True}
    roles: Roles = {"read33": model_role, "pay": {"call": "m:f"}}
    routes = ["read33 -> pay", "pay -> complete"]
    for index in range(33):
        roles |= {
            f"read{index}": model_role,
            f"score{index}": SCORING_ROLE,
            f"gate{index}": make_gate(f"amount > {100 + index}", None),
        }
        roles |= {
            f"review{index}": {**PASSTHROUGH_ROLE, "approval": True},
            f"skip{index}": PASSTHROUGH_ROLE,
            f"log{index}": PASSTHROUGH_ROLE,
        }
        routes += [
            f"read{index} -> score{index}",
            f"score{index} -> gate{index}",
            f"log{index} -> read{index + 1}",
        ]
        routes += [
            f"gate{index} -> review{index} [when=yes]",
            f"gate{index} -> skip{index} [when=no]",
            f"skip{index} -> log{index}",
        ]
        routes += [f"review{index} -> log{index}", f"review{index} -> complete [when=denied]"]
    return roles, routes


def build_guarantees(limit: int) -> list[dict[str, Any]]:
    """Return ten guarantees for the approval stages. A `limit` below 100 breaks the four that use it."""
    return [
        *(
            {"at": "pay", "require": f"amount <= {limit + index} or approved('review{index}', amount)"}
            for index in (0, 9, 20, 32)
        ),
        {"at": "pay", "at_most": 1},
        {"at": "complete", "at_most": 1},
        {"at": "pay", "after": ["score0", "gate32"]},
        {"at": "pay", "not_from_model": ["amount"]},
        {"at": "log32", "not_from_model": ["score"]},
        {"hidden_from_models": ["amount"]},
    ]


GUARANTEES = {"ten guarantees": build_guarantees(100), "ten guarantees, four broken": build_guarantees(50)}
SHAPES = {
    **dict.fromkeys(GUARANTEES, build_approval_stages()),
    "ladder of numbers": build_ladder("amount < {}", "amount >= {}"),
    "ladder of strings": build_ladder("kind == 'k{}'", "kind != 'k{}'"),
    "ladder, a gap in every gate": build_ladder("amount < {}", "amount > {}"),
    "diamonds": build_diamonds(PASSTHROUGH_ROLE, "amount"),
    "diamonds that change the payload": build_diamonds(SCORING_ROLE, "score"),
    "windows": build_windows(),
    "one cycle": build_cycle(),
}


def main() -> None:
    """Print the checker's time and its number of findings for each shape."""
    fields = {"amount": "number", "score": "number", "kind": "string"}
    for shape, (roles, routes) in SHAPES.items():
        workflow = Workflow.model_validate(
            {
                "name": "big",
                "input": fields,
                "roles": roles,
                "routes": routes,
                "guarantees": GUARANTEES.get(shape, []),
            }
        )
        started_at, cpu_started_at = time.perf_counter(), time.process_time()
        report = check_workflow(workflow)
        timing = (
            f"{time.perf_counter() - started_at:5.2f} s ({time.process_time() - cpu_started_at:.2f} s of CPU)"
        )
        print(f"{shape:34} {len(roles)} roles  {timing}  {len(report.findings)} findings", flush=True)


if __name__ == "__main__":
    main()
