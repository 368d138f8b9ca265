"""Tool stubs for offices.toml. `synapse eval` reads their signatures, and each task supplies their results.

The names, parameters and docstrings are the model's prompt, so changing them invalidates published results.
"""

from datetime import date
from typing import Any, Literal

from neuron_core import tool

ToolResult = dict[str, Any]


# A gym


def get_membership(member_id: str) -> ToolResult:
    """Show a membership's plan and the amount that is overdue."""
    raise NotImplementedError


def get_plan_terms(plan_code: str) -> ToolResult:
    """Show for how many months a plan may be frozen."""
    raise NotImplementedError


@tool(repeatable=False)
def freeze_membership(member_id: str, months: int) -> ToolResult:
    """Pause a membership and its payments, from the next billing day."""
    raise NotImplementedError


# A hotel


def get_reservation(reservation_id: str) -> ToolResult:
    """Show a guest's reservation, with its room number."""
    raise NotImplementedError


def check_room_availability(room_number: str) -> ToolResult:
    """Show for how many nights a room is free after its guest is due to leave."""
    raise NotImplementedError


@tool(repeatable=False)
def extend_stay(reservation_id: str, extra_nights: int) -> ToolResult:
    """Add nights to a reservation, and return the extra charge."""
    raise NotImplementedError


# A garage


def get_vehicle(plate: str) -> ToolResult:
    """Find a customer's vehicle by its number plate."""
    raise NotImplementedError


def find_slot(job: Literal["oil_change", "brakes", "tyres", "inspection"], day: date) -> ToolResult:
    """Find a free workshop slot for a job on a day. The slot_id is null if there is none."""
    raise NotImplementedError


@tool(repeatable=False)
def book_appointment(vehicle_id: str, slot_id: str) -> ToolResult:
    """Book a vehicle into a slot, and return the appointment's id."""
    raise NotImplementedError


# An appliance maker


def get_appliance(serial_number: str) -> ToolResult:
    """Show a registered appliance's model and whether it is under warranty."""
    raise NotImplementedError


def get_service_method(model_code: str) -> ToolResult:
    """Show whether a faulty appliance of this model is repaired or replaced."""
    raise NotImplementedError


@tool(repeatable=False)
def send_technician(serial_number: str) -> ToolResult:
    """Order a free repair at the customer's home."""
    raise NotImplementedError


@tool(repeatable=False)
def ship_replacement(serial_number: str) -> ToolResult:
    """Send the customer a new appliance free of charge."""
    raise NotImplementedError


# A coffee wholesaler


def get_trade_account(account_id: str) -> ToolResult:
    """Show whether a trade customer's account is on hold."""
    raise NotImplementedError


def get_product(sku: str) -> ToolResult:
    """Show a product's name and how many cases are in stock."""
    raise NotImplementedError


@tool(repeatable=False)
def place_order(account_id: str, sku: str, cases: int) -> ToolResult:
    """Order cases of a product, and return the order's id."""
    raise NotImplementedError


@tool(repeatable=False)
def email_confirmation(order_id: str, email_address: str) -> ToolResult:
    """Email the confirmation of an order."""
    raise NotImplementedError


# A water company


def get_bill(bill_id: str) -> ToolResult:
    """Show a bill's account number and its late fee."""
    raise NotImplementedError


def get_payment_history(account_number: str) -> ToolResult:
    """Show how many earlier bills of an account were paid late in the past year."""
    raise NotImplementedError


@tool(repeatable=False)
def waive_late_fee(bill_id: str) -> ToolResult:
    """Take the late fee off a bill."""
    raise NotImplementedError


@tool(repeatable=False)
def refer_to_supervisor(bill_id: str) -> ToolResult:
    """Ask a supervisor to decide on a bill's late fee."""
    raise NotImplementedError
