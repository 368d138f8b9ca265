"""Tests `synapse run --inputs` as a process, with an embedded Redis."""

import signal

from tests.support.fleet import wait_until

APPROVAL_WORKFLOW = 'routes = ["a -> complete"]\nroles.a = { rules = [{}], approval.when = "wait" }\n'


def test_empty_file_name_starts_no_run(embedded):
    embedded.write_file("flow.toml", APPROVAL_WORKFLOW)
    result = embedded.run_command("run", "flow.toml", "--inputs", "")
    assert (result.returncode, result.stdout) == (2, "")


def test_interrupted_batch_reports_progress(embedded):
    embedded.write_file("flow.toml", APPROVAL_WORKFLOW)
    embedded.write_file("in.jsonl", '{"wait": false}\n{"wait": true}\n')
    command = embedded.start_command("run", "flow.toml", "--inputs", "in.jsonl")
    wait_until(lambda: "synapse runs approve" in command.log.read_text())
    command.send_signal(signal.SIGINT)
    assert command.wait(30) == 130
    assert "2 records read and 1 reported" in command.log.read_text()


def test_expired_run_does_not_discard_other_results(embedded):
    embedded.write_file(
        "flow.toml", 'retention = "1s"\n' + APPROVAL_WORKFLOW.replace(" }", ", approval.timeout = 2 }")
    )
    records = '{"wait": true}\n{"wait": false}\n{"wait": true}\n'
    result = embedded.run_command("run", "flow.toml", "--inputs", "-", input=records)
    assert result.returncode == 1
    assert "line 2: There is no run" in result.stderr and "3 records in" in result.stderr
