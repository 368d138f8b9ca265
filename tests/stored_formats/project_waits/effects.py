"""The functions of the stored runs. Each appends its side effect to the file `effects`."""

from pathlib import Path


def pay(payload):
    with Path(__file__).with_name("effects").open("a") as file:
        file.write(f"pay {payload['name']} {payload['amount']}\n")
    return {"paid": payload["amount"]}
