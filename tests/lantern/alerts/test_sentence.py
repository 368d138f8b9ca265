"""Tests the evaluator that compares a model's alert text with the facts, and the fallback template."""

import pytest

from lantern.alerts.sentence import find_rejection_reason
from lantern.alerts.wording import list_omitted_causes, template
from tests.support.lantern_snapshots import FAILED_READING, GateDriver, make_mount

MEMORY_REPORT = GateDriver(hold=0).run_tick(memory=91.4)


@pytest.mark.parametrize(
    "text",
    [
        "My memory is at 91.4%.",
        "I'm at 91% memory, over my limit of 70%! Chrome holds 5 GiB.",
        "My RAM is ninety-one point four percent full.",
        "One of my programs is eating my memory.",
        "My memory is higher than normal.",
    ],
)
def test_faithful_sentence_passes(text):
    assert find_rejection_reason(text, MEMORY_REPORT.facts) is None


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("My memory is at 97%.", "97 is not in the facts"),
        ("My memory is at 91.9%.", "91.9 is not"),
        ("My memory is at 1.4%.", "1.4 is not"),
        ("My memory is at 91,4%.", "4 is not"),
        ("My memory is ninety-nine percent full.", "99 is not"),
        ("My memory is one hundred percent full.", "100 is not"),
        ("I am at 91.4%.", "Name memory"),
        ("My disk is at 91.4%.", "Name memory"),
        ("", "Name memory"),
        ("My memory is full. It hurts. Help!", "two short sentences"),
        ("My memory is full.It hurts.Help", "two short sentences"),
        ("- memory\n- is\n- full", "two short sentences"),
        ("My memory is " + "very " * 100 + "full.", "too long"),
        ("My memory is perfectly fine at 91.4%.", "Do not say that all is well"),
        ('{"memory": 91.4}', "not JSON"),
    ],
)
def test_unfaithful_sentence_is_rejected_with_reason(text, reason):
    assert reason in find_rejection_reason(text, MEMORY_REPORT.facts)


def test_every_breached_signal_must_be_named():
    facts = GateDriver(hold=0).run_tick(memory=91.4, cpu=99).facts
    assert "Name CPU" in find_rejection_reason("My memory is at 91.4%.", facts)


def test_recovery_phrased_as_alert_is_rejected():
    gate = GateDriver(hold=0)
    gate.run_tick(memory=91.4)
    assert "back to normal" in find_rejection_reason(
        "My memory is dangerously high at 30%!", gate.run_tick().facts
    )


@pytest.mark.parametrize(
    "readings",
    [
        {"memory": 91.4, "cpu": 99, "load": 2.75},
        {"disk": [make_mount("/srv", 97, inodes=99.9)]},
        {"checks": [("http://localhost:8080/up", "status 503")]},
        {"cpu": FAILED_READING},
        {"silent": True},
    ],
)
def test_template_passes_evaluator_for_alert_and_recovery(readings):
    gate = GateDriver(hold=0, host="web-3")
    for report in (gate.run_tick(**readings), gate.run_tick()):
        assert report.facts
        assert find_rejection_reason(template(report.model_dump())["text"], report.facts) is None


def test_cause_omitted_by_model_is_listed_in_details():
    assert list_omitted_causes(MEMORY_REPORT.news, "My memory is full.") == [
        "Most memory: chrome (5 GiB) and java (700 MiB)"
    ]
    assert list_omitted_causes(MEMORY_REPORT.news, template(MEMORY_REPORT.model_dump())["text"]) == []
