"""Units of measurement and currencies, with exact conversion between the units of one dimension."""

import re
from dataclasses import dataclass
from fractions import Fraction

CURRENCY_SYMBOLS = "$£¥\u20a0-\u20bf"
"""The currency symbols, for use inside a regular expression's character class."""

# Unit sizes by dimension. "calendar" is separate from "time" because a month has no fixed length, and each
# currency is its own dimension.
_UNIT_SIZES = {
    "length": {
        "mm millimetre millimeter": "0.001", "cm centimetre centimeter": "0.01", "m metre meter": "1",
        "km kilometre kilometer": "1000", 'in inch inches " ″': "0.0254", "ft foot feet ′": "0.3048",
        "yd yard": "0.9144", "mi mile": "1609.344",
    },
    "mass": {
        "mg milligram": "0.001", "g gram": "1", "kg kilo kilogram": "1000", "tonne": "1000000",
        "oz ounce": "28.349523125", "lb pound": "453.59237", "stone": "6350.29318",
    },
    "volume": {"ml millilitre milliliter": "0.001", "cl": "0.01", "l litre liter": "1"},
    "time": {
        "sec second": "1", "min minute": "60", "h hr hour": "3600", "day": "86400", "wk week": "604800",
        "fortnight": "1209600",
    },
    "calendar": {"mo month": "1", "quarter": "3", "yr year": "12", "decade": "120"},
    "share": {"% percent": "1"},
    "USD": {"usd $ dollar": "1", "cent ¢": "0.01"},
    "EUR": {"eur € euro": "1", "cent": "0.01"},
    "GBP": {"gbp £ pound": "1", "pence": "0.01"},
    "JPY": {"jpy ¥ yen": "1"},
    "INR": {"inr ₹ rupee": "1"},
    "CHF": {"chf franc": "1"},
    "CAD": {"cad $ dollar": "1"},
    "AUD": {"aud $ dollar": "1"},
}  # fmt: skip


@dataclass(frozen=True)
class Unit:
    """A unit of measurement.

    Attributes:
        dimension: The group of units that it converts to, such as "mass" or "USD".
        size: Its size in the base unit of that dimension.
    """

    dimension: str
    size: Fraction

    @property
    def family(self) -> str:
        """What the unit measures.

        Unlike a dimension, a family such as "money" has units that do not convert.
        """
        return "money" if self.dimension.isupper() else self.dimension.replace("calendar", "time")


UNITS: dict[str, tuple[Unit, ...]] = {}
for _dimension, _sizes in _UNIT_SIZES.items():
    for _names, _size in _sizes.items():
        for _name in _names.split():
            UNITS[_name] = (*UNITS.get(_name, ()), Unit(_dimension, Fraction(_size)))


DAY = UNITS["day"]
_PERIOD_ALIASES = {"daily": "day", "annual": "year", "annually": "year", "annum": "year", "pcm": "month"}


def lookup_units(word: str) -> tuple[Unit, ...]:
    """Return each unit that `word` can mean, in any case and number. "pounds" is a mass or a currency."""
    word = word.lower().replace(" ", "")
    return UNITS.get(word) or (UNITS.get(word.removesuffix("s"), ()) if len(word) > 2 else ())


def find_periods(text: str) -> tuple[Unit, ...]:
    """Return the time units that `text` names, as "week", "per annum" and "monthly" do.

    A "bi" or "semi" prefix doubles the size, only so that the period differs from the unprefixed one.
    """
    periods: list[Unit] = []
    for prefix, word in re.findall(r"\b((?:bi|semi)-?)?([a-z]+)\b(?! ago)", text.lower()):
        units = (
            candidate
            for candidate in lookup_units(_PERIOD_ALIASES.get(word, word.removesuffix("ly")))
            if candidate.family == "time"
        )
        periods += [Unit(unit.dimension, unit.size * 2) if prefix else unit for unit in units]
    return tuple(periods)


def get_conversion_factor(source_units: tuple[Unit, ...], target_units: tuple[Unit, ...]) -> Fraction | None:
    """Return the factor from `source_units` to `target_units`, or None if they share no dimension."""
    return next(
        (
            source.size / target.size
            for source in source_units
            for target in target_units
            if source.dimension == target.dimension
        ),
        None,
    )
