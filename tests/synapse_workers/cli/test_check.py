"""The commands `synapse check` and `synapse graph`."""

from tests.support.checked_workflows import invoke_on_workflow

UNPROVABLE_WORKFLOW = """
routes = ["end -> think [when=a\\u001b<b>]",
  "end -> complete [when=failed]", "think -> sums", "sums -> complete"]
roles.end.rules = [{ when = "x > 1 or x <= 1", outcome = "a\\u001b<b>" }]
roles.think = { prompt = "Think.", output = { problem = "string" } }
roles.sums.solve = {}
"""


def test_not_proved_fails_only_strict_check(tmp_path):
    result = invoke_on_workflow(tmp_path, UNPROVABLE_WORKFLOW, "check")
    assert (result.exit_code, result.output.splitlines()[-1]) == (0, "w: 1 warning; not proved.")
    assert invoke_on_workflow(tmp_path, UNPROVABLE_WORKFLOW, "check", "--strict").exit_code == 1


def test_control_characters_in_file_are_escaped(tmp_path):
    output = invoke_on_workflow(tmp_path, UNPROVABLE_WORKFLOW.replace("[when=a", "[when=z"), "check").output
    assert "\\x1b<b>" in output
    assert "\x1b" not in output


def test_graph_colors_roles_by_pool_and_escapes_names(tmp_path):
    lines = [
        line.strip()
        for line in invoke_on_workflow(tmp_path, UNPROVABLE_WORKFLOW, "graph").output.splitlines()
    ]
    assert lines[:11] == [
        "flowchart TD",
        "start([start])",
        'r0["end"]:::rules',
        'r1["think"]:::llm',
        'r2["sums"]:::solver',
        "complete([complete])",
        "start --> r0",
        'r0 -->|"a#27;#60;b#62;"| r1',
        'r0 -.->|"failed"| complete',
        "r1 --> r2",
        "r2 --> complete",
    ]
    assert [line.split()[1] for line in lines[11:]] == ["rules", "llm", "solver"]
