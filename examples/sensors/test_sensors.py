"""Run with `pytest`. It needs no Redis or worker."""

from pathlib import Path

from synapse_workers.testing import TestClient

SENSORS = Path(__file__).with_name("sensors.toml")
READINGS = {
    "cpu": {"percent": 31},
    "memory": {"percent": 58},
    "disk": {"percent": 40},
    "temperature": {"celsius": 88},
    "fan": {"rpm": 0},
    "network": {"up": True},
}


def test_six_readings_make_one_run():
    with TestClient() as client:
        (run_id,) = {client.signal(SENSORS, name, "press-1", data) for name, data in READINGS.items()}
        assert client.get(run_id).output == {"key": "press-1", **READINGS, "alarm": "press-1 is unwell."}


def test_silent_sensors_are_named_and_a_late_one_opens_the_next_window():
    with TestClient() as client:
        for name in ("cpu", "memory", "temperature", "network"):
            run_id = client.signal(SENSORS, name, "press-1", READINGS[name])
        client.advance("10s")
        assert client.get(run_id).output["alarm"] == "press-1 sent no disk, fan."
        assert client.signal(SENSORS, "disk", "press-1", READINGS["disk"]) != run_id
