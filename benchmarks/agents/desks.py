"""Tool stubs for desks.toml. `synapse eval` reads their signatures, and each task supplies their results.

The names, parameters and docstrings are the model's prompt, so changing them invalidates published results.
"""

from typing import Literal

from neuron_core import tool

non_repeatable_tool = tool(repeatable=False)


def lookup_order(order: str):
    """Find an order by its number."""


@non_repeatable_tool
def refund(order: str, amount: float):
    """Pay money back."""


@non_repeatable_tool
def open_ticket(order: str):
    """Pass an order to a manager."""


def find_member(card: str):
    """Show a library member's account."""


def find_book(title: str):
    """Find a book's code and free copies."""


@non_repeatable_tool
def lend(card: str, code: str):
    """Lend a book to a member."""


def get_balance(account: str):
    """Show an account's balance."""


def find_payee(name: str):
    """Find a saved payee's id."""


@non_repeatable_tool
def transfer(account: str, payee: str, amount: float):
    """Send money to a payee's id."""


def find_room(people: int, day: str):
    """Find a free meeting room."""


@non_repeatable_tool
def book_room(room: str, day: str):
    """Book a room."""


@non_repeatable_tool
def invite(email: str, room: str):
    """Send one guest an invitation."""


@non_repeatable_tool
def join_waitlist(day: str):
    """Ask to be told when a room is free."""


def get_employee(user: str):
    """Show an employee's status and team."""


def get_system(system: str):
    """Show which team may use a system."""


@non_repeatable_tool
def grant(user: str, system: str, level: Literal["read", "write"]):
    """Give access to a system."""


def get_prescription(number: str):
    """Show a prescription's drug and refills left."""


def check_stock(drug: str):
    """Show the packs in stock."""


@non_repeatable_tool
def dispense(number: str):
    """Prepare one refill."""


@non_repeatable_tool
def text_patient(phone: str):
    """Tell the patient that a refill is ready."""


def get_health(service: str):
    """Show whether a service is healthy, and its owner."""


def get_freeze(service: str):
    """Show whether changes are frozen."""


@non_repeatable_tool
def restart(service: str):
    """Restart a service."""


@non_repeatable_tool
def page(owner: str):
    """Wake a service's owner."""


def track(parcel: str):
    """Show a parcel's status."""


def check_postcode(postcode: str):
    """Show whether we deliver to a postcode."""


@non_repeatable_tool
def redirect(parcel: str, postcode: str):
    """Send a parcel to another postcode."""
