"""Reads a duration as people write it: `90`, `10m`, `1h30m`, `1 hour 30 minutes`, `1:30:00`."""

import re

_MAX_SECONDS = 1e9 * 86400
_UNITS = {
    name: seconds
    for names, seconds in (
        ("ms msec millisecond milliseconds", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 7 * 86400),
    )
    for name in names.split()
}
NUMBER = r"(?:[0-9]{1,15}(?:\.[0-9]+)?|\.[0-9]+)"
_TERM = rf"({NUMBER})\s*([a-z]+)"


def seconds(duration: str) -> float:
    """Return the duration in seconds. Raises ValueError, with advice as its text.

    `1:30` and `1h30` are refused, since the unit of their last number is a guess.
    """
    text, total = duration.strip().lower(), 0.0
    if re.fullmatch(NUMBER, text):
        total = float(text)
    elif clock := re.fullmatch(r"([0-9]{1,9}):([0-5][0-9]):([0-5][0-9])", text):
        total = int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    elif re.fullmatch(rf"{_TERM}(?:(?:,?\s+and\s+|,\s+|\s*){_TERM})*", text):
        parts = [(float(number), _UNITS.get(unit, 0)) for number, unit in re.findall(_TERM, text)]
        units = [unit for _, unit in parts]
        if all(units) and len(set(units)) == len(units):
            total = sum(number * unit for number, unit in parts)
    if not 0 < total <= _MAX_SECONDS:
        raise ValueError("write a duration such as 90s, 10m or 1h30m")
    return total
