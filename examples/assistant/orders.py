"""The assistant's tools. Replace `ORDERS` with your own system, and restrict each customer to their orders.

The model reads each function's name, parameters and docstring.
"""

ORDERS = {
    "A-100": {"item": "blue mug", "status": "packing"},
    "A-200": {"item": "oak desk", "status": "shipped"},
}


def find_order(order_id: str) -> dict:
    """Look up an order's item and status."""
    return {"order_id": order_id, **ORDERS.get(order_id, {"status": "unknown"})}


def cancel_order(order_id: str) -> dict:
    """Cancel an order."""
    ORDERS[order_id]["status"] = "cancelled"
    return find_order(order_id)
