"""Builders of small workflows for the checker's tests."""

from click.testing import CliRunner

from synapse_workers import Workflow
from synapse_workers.check import check_workflow
from synapse_workers.cli import synapse
from synapse_workers.workflow.workflow_tree import attach_descendants, rebuild_workflow

PASS_THROUGH_ROLE = {"rules": [{}]}
WINDOW_ROLE = {"aggregate": {}}

# An input schema, and three guarantees about its field.
X_INPUT = {"x": "number"}
X_AT_MOST_100 = {"at": "pay", "require": "x <= 100"}
X_NOT_FROM_MODEL = {"at": "pay", "not_from_model": ["x"]}
X_HIDDEN = {"hidden_from_models": ["x"]}


def make_rules_role(*conditions, **keys):
    """Return a role with one rule for each of `conditions`, whose outcomes are "a", "b" and "c".

    None gives a rule without `when`. `keys` are added to the role.
    """
    return {
        "rules": [
            {"when": condition, "outcome": outcome}
            for condition, outcome in zip(conditions, "abc", strict=False)
        ],
        **keys,
    }


def make_function_role(**keys):
    """Return a role that calls the placeholder function "m:f", with the extra `keys`."""
    return {"call": "m:f", **keys}


def list_findings(report):
    """Return the code and the role of each finding in `report`."""
    return [(finding.code, finding.role) for finding in report.findings]


def make_llm_role(**keys):
    """Return an LLM role with a placeholder prompt and the extra `keys`."""
    return {"prompt": "p", **keys}


def make_guaranteed_workflow(guarantee, routes, input=X_INPUT, **roles):
    """Return a workflow with one guarantee, named "G".

    Args:
        guarantee: The guarantee's keys.
        routes: The routes, separated by semicolons. If one leads to "pay", that role is added and leads to
            "complete".
        input: The workflow's input schema.
        roles: The roles, by name.
    """
    if "-> pay" in routes:
        routes, roles = routes + "; pay -> complete", {"pay": make_function_role(), **roles}
    guarantees = [{"name": "G", **guarantee}]
    return Workflow(
        name="w", input=input, routes=routes.replace(";", "\n"), roles=roles, guarantees=guarantees
    )


def get_verdict(*arguments, **roles):
    """Check `make_guaranteed_workflow(*arguments, **roles)`, and return the verdict on its guarantee."""
    return check_workflow(make_guaranteed_workflow(*arguments, **roles)).guarantees[0]


def link_workflows(parent, *children):
    """Return `parent` with `children` attached, as if each were loaded from the file NAME.toml."""
    members = {}
    for member in (parent, *children):
        files = {file for role in member.roles.values() for file in role.child_files}
        members[member.name] = rebuild_workflow(
            member, child_names={file: file.removesuffix(".toml") for file in files}
        )
    return attach_descendants(members, parent.name)


def invoke_on_workflow(directory, workflow_text, *arguments):
    """Write `workflow_text` to a file in `directory`, and run `synapse ARGUMENTS FILE` in this process."""
    (directory / "w.toml").write_text(workflow_text)
    return CliRunner().invoke(synapse, [*arguments, str(directory / "w.toml")], catch_exceptions=False)
