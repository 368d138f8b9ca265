"""Dates, local times and instants: their ISO 8601 text, and calendar arithmetic.

A payload holds them as strings. Schemas, conditions and timers all parse those strings here.
"""

import calendar
import re
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta, timezone
from enum import IntEnum
from fractions import Fraction
from functools import lru_cache
from typing import Any
lazy from zoneinfo import ZoneInfo

SECONDS_PER_DAY = 86_400
MAX_DAY_ORDINAL = date.max.toordinal()
# Beside `format = "date-time"`, it is "optional" or "forbidden" if the UTC offset is not required.
OFFSET_KEYWORD = "x-offset"

# True in a step of a run that was stored before dates were types. Such a run keeps its behaviour: dates
# compare as text, and schemas do not enforce their formats.
are_dates_text = ContextVar("synapse_are_dates_text", default=False)

_DATE_TIME = re.compile(
    r"(?P<date>\d{4}-\d\d-\d\d)"
    r"(?:[Tt ](?P<clock>\d[\d:]*)(?:[.,](?P<fraction>\d{1,30}))?(?P<offset> ?[Zz]| ?[+-][\d:]+)?"
    r"(?:\[(?P<critical>!)?(?P<zone>[\w+\-/:.]{1,64})\])?"
    r"(?:\[[a-z_][a-z\d_-]*=[A-Za-z\d-]+\]|\[!u-ca=(?:iso8601|gregory)\])*)?",
    re.ASCII,
)


class DateKind(IntEnum):
    """The three types of date. Values of different kinds have no order."""

    DATE = 1
    LOCAL_TIME = 2
    INSTANT = 3

    @property
    def description(self) -> str:
        """Its name with an example, for error messages."""
        return {
            DateKind.DATE: "a date such as 2025-01-31",
            DateKind.LOCAL_TIME: "a time without a UTC offset, such as 2025-01-31T09:00:00",
            DateKind.INSTANT: "a time with a UTC offset, such as 2025-01-31T09:00:00Z",
        }[self]


@dataclass(frozen=True)
class DateValue:
    """A date, a local time or an instant.

    Attributes:
        kind: Which of the three it is.
        day: The ordinal of its calendar date, as written.
        clock: Its time of day as written, in seconds.
        offset: Its UTC offset in seconds, which is 0 unless it is an instant.
    """

    kind: DateKind
    day: int
    clock: Fraction = Fraction(0)
    offset: int = 0

    @property
    def position(self) -> Fraction:
        """Its position on the time line of its kind, in seconds."""
        return self.day * SECONDS_PER_DAY + self.clock - self.offset

    @property
    def calendar_date(self) -> date:
        """Its calendar date, as written."""
        return date.fromordinal(self.day)

    def to_datetime(self) -> datetime:
        """Convert it to a `datetime`, which is aware if it is an instant, and has whole microseconds."""
        zone = timezone(timedelta(seconds=self.offset)) if self.kind is DateKind.INSTANT else None
        midnight = datetime.combine(self.calendar_date, time(), zone)
        return midnight + timedelta(microseconds=int(self.clock * 10**6))

    def format_text(self) -> str:
        """Return its ISO 8601 text."""
        if self.kind is DateKind.DATE:
            return self.calendar_date.isoformat()
        text = self.to_datetime().isoformat(timespec="seconds")
        fraction = f".{int(self.clock % 1 * 10**30):030}".rstrip("0").rstrip(".")
        return text[:19] + fraction + ("Z" if text[19:] == "+00:00" else text[19:])

    def add_seconds(self, seconds: int) -> DateValue:
        """Return it `seconds` later, at the same offset. Raises OverflowError outside the years 1 to 9999."""
        days, clock = divmod(self.clock + seconds, SECONDS_PER_DAY)
        if not 1 <= self.day + days <= MAX_DAY_ORDINAL:
            raise OverflowError
        return replace(self, day=self.day + days, clock=clock)

    def add_months(self, months: int) -> DateValue:
        """Return it `months` later, on the month's last day if that month is too short.

        Raises:
            OverflowError: The result is outside the years 1 to 9999.
        """
        start = self.calendar_date
        year, month_index = divmod(start.year * 12 + start.month - 1 + months, 12)
        if not date.min.year <= year <= date.max.year:
            raise OverflowError
        day = min(start.day, calendar.monthrange(year, month_index + 1)[1])
        return replace(self, day=date(year, month_index + 1, day).toordinal())

    def count_months_until(self, end: DateValue) -> int:
        """Return how many whole months `add_months` can go towards the calendar date of `end`."""
        first, last = self.calendar_date, end.calendar_date
        months = (last.year - first.year) * 12 + last.month - first.month
        anniversary = self.add_months(months).day
        return months - (anniversary > end.day) if end.day >= self.day else months + (anniversary < end.day)


def parse_date_value(value: object) -> DateValue | None:
    """Parse an ISO 8601 date or date-time, with an optional RFC 9557 suffix such as `[Europe/Athens]`.

    Returns:
        None if `value` is not such a string, or if its zone does not determine one instant.
    """
    if isinstance(value, str) and value[4:5] == "-" and len(value) <= 200:
        return _parse_text(value)
    return None


def parse_datetime(text: str) -> datetime:
    """Parse `text` as `parse_date_value` does, or in another ISO 8601 form. Raises ValueError if invalid."""
    return parsed.to_datetime() if (parsed := parse_date_value(text)) else datetime.fromisoformat(text)


def get_allowed_kinds(schema: dict[str, Any]) -> tuple[DateKind, ...]:
    """Return the kinds that the `format` of `schema` allows. It is empty unless that is a date format."""
    match schema.get("format"), schema.get(OFFSET_KEYWORD):
        case "date", _:
            return (DateKind.DATE,)
        case "date-time", "optional":
            return DateKind.INSTANT, DateKind.LOCAL_TIME
        case "date-time", "forbidden":
            return (DateKind.LOCAL_TIME,)
        case "date-time", _:
            return (DateKind.INSTANT,)
    return ()


@lru_cache(maxsize=4096)
def _parse_text(text: str) -> DateValue | None:
    if not (parts := _DATE_TIME.fullmatch(text)):
        return None
    try:
        if not parts["clock"]:
            return DateValue(DateKind.DATE, date.fromisoformat(text).toordinal())
        # A leap second counts as the second before it.
        clock = re.sub(r"^(\d\d:\d\d):60$", r"\1:59", parts["clock"])
        offset_text = (parts["offset"] or "").strip().upper()
        timestamp = datetime.fromisoformat(f"{parts['date']}T{clock}{offset_text}")
        offset = timestamp.utcoffset()
        if parts["zone"] and (offset is None or (parts["critical"] and offset_text != "Z")):
            offset = _resolve_offset(timestamp, parts["zone"])
    except ValueError, LookupError, OSError:
        return None
    if parts["fraction"] and len(clock.replace(":", "")) != len("hhmmss"):
        return None
    seconds = (
        timestamp.hour * 3600
        + timestamp.minute * 60
        + timestamp.second
        + Fraction(f"0.{parts['fraction'] or 0}")
    )
    if offset is None:
        return DateValue(DateKind.LOCAL_TIME, timestamp.toordinal(), seconds)
    return DateValue(DateKind.INSTANT, timestamp.toordinal(), seconds, int(offset.total_seconds()))


def _resolve_offset(timestamp: datetime, zone_name: str) -> timedelta | None:
    """Return the one offset that `timestamp` can have in the zone, or raise ValueError."""
    zone = time.fromisoformat(f"00:00{zone_name}").tzinfo if zone_name[0] in "+-" else ZoneInfo(zone_name)
    offsets = {timestamp.replace(tzinfo=zone, fold=fold).utcoffset() for fold in (0, 1)}
    [offset] = offsets & {timestamp.utcoffset()} if timestamp.tzinfo else offsets
    return offset
