"""Simulates the sensors of three machines, which send their readings concurrently and in random order."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from synapse_workers import Client, load_workflow

HEALTHY_READINGS = {
    "cpu": {"percent": 31},
    "memory": {"percent": 58},
    "disk": {"percent": 40},
    "temperature": {"celsius": 45},
    "fan": {"rpm": 1800},
    "network": {"up": True},
}
MACHINES = {
    "press-1": HEALTHY_READINGS,
    "press-2": {**HEALTHY_READINGS, "temperature": {"celsius": 88}, "fan": {"rpm": 0}},
    "press-3": {name: data for name, data in HEALTHY_READINGS.items() if name != "disk"},
}
READINGS = [(name, key, data) for key, sensors in MACHINES.items() for name, data in sensors.items()]

if __name__ == "__main__":
    workflow = load_workflow(Path(__file__).with_name("sensors.toml"))
    with Client() as client, ThreadPoolExecutor() as executor:
        if client.embedded:
            client.start_worker(workflow)
        shuffled_readings = random.sample(READINGS, len(READINGS))
        run_ids = set(executor.map(lambda reading: client.signal(workflow, *reading), shuffled_readings))
        outputs = [client.wait(run_id).output for run_id in run_ids]
        for output in sorted(outputs, key=lambda output: output["key"]):
            print(output.get("alarm", f"{output['key']} is healthy."))
