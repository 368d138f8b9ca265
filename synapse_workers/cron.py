"""Evaluates cron expressions in a named time zone or in UTC.

The machine's own zone is never used, so that the schedulers on all machines agree.
"""

import functools
import zoneinfo
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo

from cronsim import CronSim, CronSimError

from neuron_core.error_text import find_closest_match

_MACROS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def get_next_fire_time(expression: str, after: float, timezone: str | None = None) -> float:
    """Return the first Unix time later than `after` at which `expression` fires in `timezone`, or in UTC.

    Raises:
        ValueError: If `expression` or `timezone` is invalid, or the expression never fires.
    """
    if (macro := expression.strip().lower()).startswith("@") and macro not in _MACROS:
        raise ValueError(f'"{expression}" is not a cron line. Write one of {", ".join(_MACROS)}')
    start = datetime.fromtimestamp(after, find_timezone(timezone) if timezone else UTC)
    try:
        return next(time for time in _iter_fire_times(_MACROS.get(macro, expression), start) if time > after)
    except (CronSimError, StopIteration) as error:
        raise ValueError(
            f'"{expression}" is not a cron line ({str(error) or "it never fires"}). '
            'Write minute, hour, day, month and weekday, such as "*/5 * * * *"'
        ) from None


@functools.cache
def find_timezone(name: str) -> tzinfo:
    """Return the IANA time zone `name`.

    Raises:
        ValueError: If there is none. "localtime" is rejected, since it differs between machines.
    """
    names = sorted(zoneinfo.available_timezones() - {"localtime"})
    if name not in names:
        city = "/" + name.rpartition("/")[2].replace(" ", "_").lower()
        suggestion = next((candidate for candidate in names if candidate.lower().endswith(city)), None)
        suggestion = suggestion or find_closest_match(
            name, (candidate for candidate in names if "/" in candidate), cutoff=0.8
        )
        hint = f'Did you mean "{suggestion}"?' if suggestion else 'Write a name such as "Europe/Berlin"'
        raise ValueError(f'"{name}" is not a time zone. {hint}')
    return zoneinfo.ZoneInfo(name)


def _iter_fire_times(expression: str, start: datetime) -> Iterator[float]:
    wall_times = CronSim(expression, start.replace(tzinfo=None))
    if len(wall_times.hours) < 24:
        return (_resolve_wall_time(wall_time, start.tzinfo) for wall_time in wall_times)
    # An expression that fires every hour keeps its interval across a daylight saving change. cronsim does
    # that when it is given six fields.
    return (time.timestamp() for time in CronSim(" ".join(wall_times.parts), start))


def _resolve_wall_time(wall_time: datetime, zone: tzinfo | None) -> float:
    """Return the Unix time at which clocks in `zone` first show `wall_time`, or skip past it."""
    while (aware_time := wall_time.replace(tzinfo=zone)).astimezone(UTC).astimezone(zone) != aware_time:
        wall_time = wall_time.replace(second=0) + timedelta(minutes=1)
    return aware_time.timestamp()
