"""The functions of the stored runs. Each notes its effect in the file `effects`.

The worker that writes a fixture has BEFORE_UPGRADE set, so some calls fail, and some hang until it is killed.
"""

import os
import time
from pathlib import Path

from neuron_core import tool
from synapse_workers import role_state

BEFORE_UPGRADE = "BEFORE_UPGRADE" in os.environ


def effect(text, hangs=False):
    with Path(__file__).with_name("effects").open("a") as file:
        file.write(text + "\n")
    if hangs and BEFORE_UPGRADE:
        time.sleep(3600)


def prepare(payload):
    effect(f"prepare {payload['name']}")
    return {**payload, "prepared": True}


def work(payload):
    effect(f"work {payload['name']}", payload.get("hangs"))
    if payload.get("fails") and BEFORE_UPGRADE:
        raise ConnectionError("the bank is down")
    return {"done": payload}


def count(payload):
    state = role_state()
    state["seen"] = state.get("seen", 0) + 1
    effect(f"count {payload['user']} {state['seen']}", payload.get("hangs"))
    return {"seen": state["seen"]}


def measure(payload):
    effect(f"measure {payload['item']}", payload["item"] == "three")
    return {"letters": len(payload["item"])}


def draft(payload):
    effect(f"draft {payload['round'] + 1}", payload["round"] == 1)
    return {"round": payload["round"] + 1}


def lookup(order: str) -> str:
    """Say what an order cost."""
    effect(f"lookup {order}")
    return f"{order} cost 40"


def refund(order: str) -> str:
    """Refund an order."""
    effect(f"refund {order}")
    return f"{order} is refunded"


@tool(repeatable=False)
def wire(name: str) -> dict:
    """Send money."""
    effect(f"wire {name}", hangs=True)
    return {"wired": name}
