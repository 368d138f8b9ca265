"""Converts a week's staffing needs to a MiniZinc program, and the solver's result to a roster."""

from pathlib import Path


def build_program(payload: dict) -> dict:
    """Return the source of roster.mzn with the `days`, `shifts` and `staff` in `payload` as its data.

    Raises:
        ValueError: If a person's day off is not in `days`.
    """
    days, shifts, staff = payload["days"], payload["shifts"], payload["staff"]
    # Only numbers are inserted into the program, so a name cannot inject MiniZinc code.
    data = {
        "people": len(staff),
        "days": len(days),
        "shifts": len(shifts),
        "needed": [int(shift["people"]) for shift in shifts],
        "max_shifts": [int(person["max_shifts"]) for person in staff],
        "days_off": "[" + ", ".join(_format_days_off(person, days) for person in staff) + "]",
    }
    model = Path(__file__).with_name("roster.mzn").read_text()
    return {
        "language": "minizinc",
        "source": model + "".join(f"{name} = {value};\n" for name, value in data.items()),
    }


def _format_days_off(person: dict, days: list[str]) -> str:
    if unknown_days := [day for day in person["days_off"] if day not in days]:
        raise ValueError(
            f'{person["name"]} is off on "{unknown_days[0]}", which is not one of: {", ".join(days)}'
        )
    return "{" + ", ".join(str(days.index(day) + 1) for day in person["days_off"]) + "}"


def format_roster(payload: dict) -> dict:
    """Convert the solver's `values` in `payload` to the names on each shift of each day."""
    assignments = list(zip(payload["staff"], payload["values"]["works"], strict=True))
    roster = {
        day: {
            shift["name"]: [person["name"] for person, week in assignments if week[day_index] == shift_number]
            for shift_number, shift in enumerate(payload["shifts"], start=1)
        }
        for day_index, day in enumerate(payload["days"])
    }
    return {"roster": roster, "most_shifts": payload["values"]["busiest"]}


def explain_failure(payload: dict) -> dict:
    """Return the reason that the solve in `payload` produced no verified roster."""
    is_infeasible = payload["proof"]["status"] == "unsat"
    reason = (
        "No roster meets these needs. Add staff, or allow more shifts." if is_infeasible else payload["error"]
    )
    return {"roster": None, "reason": reason}
