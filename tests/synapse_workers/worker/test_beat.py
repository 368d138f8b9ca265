"""Tests of when a cron schedule fires, in UTC and in other time zones."""

from datetime import datetime

import pytest

from neuron_core.errors import UsageError
from synapse_workers import load_workflow
from synapse_workers.worker.beat import compute_next_tick

BEFORE_DST_START, BEFORE_DST_END = "2027-03-27T12:00+01:00", "2027-10-30T12:00+02:00"


@pytest.fixture
def load_schedule(tmp_path):
    def load_from_toml(text):
        path = tmp_path / "flow.toml"
        path.write_text(f'routes = ["a -> complete"]\nroles.a.rules = [{{}}]\nschedule = {text}')
        return load_workflow(path).schedule

    return load_from_toml


def parse_timestamp(text):
    return datetime.fromisoformat(text).timestamp()


def compute_tick_times(schedule, start, count):
    """Return the first `count` tick times after `start`, for a beat that always wakes one second late."""
    tick_times, (_, due_at) = [], compute_next_tick(schedule, None, parse_timestamp(start))
    while len(tick_times) < count:
        should_fire, next_due_at = compute_next_tick(schedule, due_at, due_at + 1)
        assert should_fire
        tick_times.append(due_at)
        due_at = next_due_at
    return tick_times


@pytest.mark.parametrize(
    ("expression", "start", "expected"),
    [
        ("0 6 * * *", BEFORE_DST_START, "03-28T06:00+02 03-29T06:00+02"),
        ("0 6 * * *", BEFORE_DST_END, "10-31T06:00+01 11-01T06:00+01"),
        ("30 2 * * *", BEFORE_DST_START, "03-28T03:00+02 03-29T02:30+02"),
        ("30 2 * * *", BEFORE_DST_END, "10-31T02:30+02 11-01T02:30+01"),
        ("30 2 * * *", "2027-10-31T02:10+01:00", "11-01T02:30+01"),
        ("15 30 2 * * *", BEFORE_DST_START, "03-28T03:00+02 03-29T02:30:15+02"),
        ("*/30 2,3 * * *", BEFORE_DST_START, "03-28T03:00+02 03-28T03:30+02 03-29T02:00+02"),
        ("0 */2 * * *", "2027-10-31T01:00+02:00", "10-31T02:00+02 10-31T04:00+01"),
        ("@hourly", "2027-10-31T01:30+02:00", "10-31T02:00+02 10-31T02:00+01 10-31T03:00+01"),
        ("30 0-23 * * *", "2027-03-28T01:00+01:00", "03-28T01:30+01 03-28T03:30+02"),
        ("@daily", BEFORE_DST_END, "10-31T00:00+02 11-01T00:00+01"),
    ],
)
def test_cron_handles_daylight_saving_transitions(load_schedule, expression, start, expected):
    berlin = load_schedule(f'{{ cron = "{expression}", timezone = "Europe/Berlin" }}')
    expected_times = [parse_timestamp(f"2027-{text}") for text in expected.split()]
    assert compute_tick_times(berlin, start, len(expected_times)) == expected_times


def test_daily_tick_fires_when_midnight_is_skipped(load_schedule):
    havana = load_schedule('{ cron = "@daily", timezone = "America/Havana" }')
    assert compute_tick_times(havana, "2027-03-13T12:00-05", 1) == [parse_timestamp("2027-03-14T01:00-04")]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("@hourly", "2027-03-17T13:00"),
        ("@daily", "2027-03-18T00:00"),
        ("@Midnight", "2027-03-18T00:00"),
        ("@weekly", "2027-03-21T00:00"),
        ("@monthly", "2027-04-01T00:00"),
        ("@yearly", "2028-01-01T00:00"),
        ("@annually", "2028-01-01T00:00"),
    ],
)
def test_cron_alias_fires_in_utc(load_schedule, name, expected):
    assert compute_tick_times(load_schedule(f'"{name}"'), "2027-03-17T12:20Z", 1) == [
        parse_timestamp(f"{expected}Z")
    ]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('"@reboot"', "Write one of @hourly, @daily"),
        ('"0 6 * *"', "Write minute, hour, day, month and weekday"),
        ('{ cron = "@daily", timezone = "Europe/Berlni" }', 'Did you mean "Europe/Berlin"?'),
        ('{ cron = "@daily", timezone = "new york" }', 'Did you mean "America/New_York"?'),
        ('{ cron = "@daily", timezone = "localtime" }', "not a time zone"),
        ('{ cron = "@daily", timezone = "CEST" }', "Write a name such as"),
        ('{ cron = "@daily", timezone = "" }', "not a time zone"),
        ('{ cron = "" }', "not a cron line"),
        ('{ every = "1d", timezone = "Europe/Berlin" }', "give cron in its place"),
    ],
)
def test_invalid_schedule_error_names_its_line(load_schedule, text, expected_message):
    with pytest.raises(UsageError, match=r"flow\.toml:3") as error_info:
        load_schedule(text)
    assert expected_message in str(error_info.value)
