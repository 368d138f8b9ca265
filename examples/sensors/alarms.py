"""The alarm functions of sensors.toml. Replace them with calls to your paging system."""


def raise_alarm(payload: dict) -> dict:
    """Add an `alarm` to `payload` for a machine whose readings are unhealthy."""
    return {**payload, "alarm": f"{payload['key']} is unwell."}


def report_silence(payload: dict) -> dict:
    """Add an `alarm` to `payload` that lists the sensors that sent no reading."""
    return {**payload, "alarm": f"{payload['key']} sent no {', '.join(payload['missing'])}."}
