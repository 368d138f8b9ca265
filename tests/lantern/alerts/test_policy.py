"""Tests the gate's alert state machine on a simulated clock: holds, hysteresis, reminders and snoozes."""

import pytest

from lantern.alerts.wording import template
from tests.support.lantern_snapshots import FAILED_READING, GateDriver, make_mount

HUNG_MOUNT = {"mount": "/mnt/nas", "error": "no answer in 2 s"}


def render_message(report):
    return template(report.model_dump())["text"]


@pytest.mark.parametrize(
    ("below", "at"),
    [
        ({"memory": 69.9}, {"memory": 70}),
        ({"cpu": 79.9}, {"cpu": 80}),
        ({"disk": 84.9}, {"disk": 85}),
        ({"disk": [make_mount(inodes=84.9)]}, {"disk": [make_mount(inodes=85)]}),
        ({"load": 1.99}, {"load": 2}),
        ({"checks": [("port 1", None)]}, {"checks": [("port 1", "refused")]}),
    ],
)
def test_each_signal_alerts_at_its_threshold(below, at):
    assert GateDriver(hold=0).run_tick(**below).verdict == "healthy"
    assert GateDriver(hold=0).run_tick(**at).verdict == "alert"


def test_alert_fires_once_after_hold_period():
    assert GateDriver().collect_verdicts(8, memory=90) == ["quiet"] * 4 + ["alert"] + ["quiet"] * 3


def test_value_below_threshold_resets_hold_timer():
    gate = GateDriver()
    assert "alert" not in gate.collect_verdicts(4, cpu=99) + gate.collect_verdicts(1) + gate.collect_verdicts(
        4, cpu=99
    )


@pytest.mark.parametrize(("hold", "alerts"), [(0, 1), (60, 0)])
def test_oscillation_at_threshold_raises_at_most_one_alert(hold, alerts):
    gate = GateDriver(hold=hold)
    assert sum(bool(gate.run_tick(memory=value).news) for value in [69.9, 70.1] * 50) == alerts


def test_alert_clears_below_hysteresis_level_with_one_message():
    gate = GateDriver(hold=0)
    assert [gate.run_tick(memory=value).verdict for value in (90, 66)] == ["alert", "quiet"]
    assert render_message(gate.run_tick(memory=64)) == "My memory is back down to 64%."
    assert gate.run_tick(memory=64).verdict == "healthy"


def test_recovery_requires_hold_period():
    gate = GateDriver(hold=30)
    gate.collect_verdicts(3, cpu=99)
    assert gate.collect_verdicts(1) + gate.collect_verdicts(3, cpu=99) == ["quiet"] * 4
    assert gate.collect_verdicts(4) == ["quiet", "quiet", "recovered", "healthy"]


def test_simultaneous_alerts_share_one_message_with_each_cause():
    report = GateDriver(hold=0).run_tick(memory=91.4, cpu=99, disk=[make_mount(), make_mount("/srv", 97)])
    assert render_message(report) == (
        "My memory is at 91.4% (the limit is 70%), my CPU is at 99% (the limit is 80%) and my disk /srv is "
        "at 97% (the limit is 85%). My memory goes mostly to chrome (5 GiB) and java (700 MiB); my CPU goes "
        "mostly to ffmpeg (64%)."
    )


def test_second_full_mount_raises_new_alert():
    gate = GateDriver(hold=0)
    gate.run_tick(disk=[make_mount("/", 90), make_mount("/srv")])
    changes = gate.run_tick(disk=[make_mount("/", 90), make_mount("/srv", 90)]).news
    assert [(change.subject, change.change) for change in changes] == [("/srv", "new"), ("/", "ongoing")]


def test_firing_alert_repeats_every_four_hours():
    assert GateDriver(every=240).collect_verdicts(360, memory=90).count("alert") == 6


def test_snooze_defers_messages_until_it_ends():
    gate = GateDriver(hold=0)
    assert gate.run_tick(snooze={"host": "a", "seconds": 60}).verdict == "quiet"
    assert gate.collect_verdicts(5, memory=90) == ["quiet"] * 3 + ["alert", "quiet"]


def test_alert_that_clears_during_snooze_is_not_announced():
    gate = GateDriver(hold=0)
    gate.run_tick(snooze={"host": "a", "seconds": 60})
    assert gate.collect_verdicts(2, memory=90) + gate.collect_verdicts(4) == ["quiet"] * 2 + ["healthy"] * 4


def test_transitions_during_snooze_are_recorded_once():
    gate = GateDriver(hold=15)
    gate.run_tick(snooze={"host": "a", "seconds": 600})
    reports = [gate.run_tick(memory=value) for value in (90, 90, 90, 30, 30, 30)]
    assert [[change.change for change in report.suppressed_changes] for report in reports] == [
        [], ["new"], [], [], ["recovered"], [],
    ]  # fmt: skip
    assert GateDriver(hold=0).run_tick(memory=90).suppressed_changes == ()


def test_new_host_inherits_global_snooze():
    gate = GateDriver(hold=0, host="web-3")
    assert gate.collect_verdicts(2, memory=90, everyone_snoozed_until=gate.now + 600) == ["quiet"] * 2
    assert gate.run_tick(memory=90, everyone_snoozed_until=0).verdict == "alert"


def test_host_snooze_overrides_global_snooze():
    gate = GateDriver(hold=0, host="web-3", everyone_snoozed_until=1_000_100)
    gate.run_tick()
    gate.run_tick(snooze={"host": "web-3", "seconds": 0})
    assert gate.run_tick(memory=90).verdict == "alert"
    gate.run_tick(snooze={"host": "web-3", "seconds": 600})
    assert set(gate.collect_verdicts(10, cpu=99)) == {"quiet"}


def test_unreadable_mount_is_unknown_and_alerts_after_hold():
    gate = GateDriver(hold=30)
    assert gate.collect_verdicts(2, disk=[make_mount(), HUNG_MOUNT]) == ["unknown"] * 2
    assert render_message(gate.run_tick(disk=[make_mount(), HUNG_MOUNT])) == "I cannot read my disk /mnt/nas."
    assert gate.run_tick(disk=[make_mount(), HUNG_MOUNT]).verdict == "unknown"


@pytest.mark.parametrize("unreadable_disk", [FAILED_READING, [HUNG_MOUNT]])
def test_unknown_reading_does_not_clear_alert(unreadable_disk):
    gate = GateDriver(hold=0)
    gate.run_tick(disk=[make_mount("/mnt/nas", 99)])
    for _ in range(5):
        assert not any(change.is_recovery for change in gate.run_tick(disk=unreadable_disk).news)
    changes = {change.kind: change.change for change in gate.run_tick(disk=[make_mount("/mnt/nas", 99)]).news}
    assert changes == {"level": "ongoing", "unreadable": "recovered"}


def test_unknown_reading_does_not_block_other_signals():
    gate = GateDriver(hold=15)
    gate.run_tick(memory=90)
    assert [change.signal for change in gate.run_tick(memory=90, cpu=FAILED_READING).news] == ["memory"]


def test_disabled_signal_is_neither_high_nor_unknown():
    gate = GateDriver(hold=0, thresholds={"memory": 101, "disk": 101})
    assert gate.run_tick(memory=100, disk=FAILED_READING).verdict == "healthy"


def test_removed_mount_ends_its_alert():
    gate = GateDriver(hold=0)
    gate.run_tick(disk=[make_mount(), make_mount("/media/usb", 99)])
    assert render_message(gate.run_tick()) == "I no longer watch my disk /media/usb."
    assert gate.run_tick().verdict == "healthy"


def test_silent_host_raises_one_alert_and_keeps_existing_alerts():
    gate = GateDriver(hold=0, host="web-3")
    gate.run_tick(memory=90)
    assert render_message(gate.run_tick(silent=True)) == "I am silent and not answering."
    assert (
        render_message(gate.run_tick(memory=90))
        == "My memory is still at 90% (the limit is 70%). I am answering again."
    )


def test_once_ignores_hold_and_stored_state():
    gate = GateDriver()
    gate.collect_verdicts(5, memory=90)
    gate.run_tick(snooze={"host": "a", "seconds": 600})
    before = gate.stored
    assert gate.run_tick(memory=90, once=True).verdict == "alert"
    assert gate.run_tick(once=True).verdict == "healthy"
    assert gate.stored == before


def test_suspended_time_does_not_count_toward_hold():
    gate = GateDriver()
    gate.collect_verdicts(2, cpu=99)
    gate.now += 8 * 3600
    assert gate.collect_verdicts(5, cpu=99) == ["quiet"] * 4 + ["alert"]


def test_worker_clock_skew_does_not_repeat_alert():
    gate = GateDriver(hold=0)
    gate.run_tick(memory=90, read_at=1)
    gate.now -= 40
    assert gate.run_tick(memory=90, read_at=2).verdict == "quiet"


def test_long_tick_interval_alerts_once():
    assert GateDriver(every=900).collect_verdicts(10, memory=90).count("alert") == 1


def test_out_of_order_snapshot_is_ignored():
    gate = GateDriver(hold=0)
    gate.run_tick(memory=90)
    assert gate.run_tick(memory=10, read_at=gate.now - 15).verdict == "quiet"


def test_invalid_input_error_names_field():
    with pytest.raises(ValueError, match=r"thresholds\.memroy: no such name"):
        GateDriver(thresholds={"memroy": 1}).run_tick()
