"""Figures and names as a reader sees them."""

from gradhooks.text import escaped


def ms(value: float) -> str:
    size = abs(value)
    if size >= 7_200_000:
        return f"{value / 3_600_000:,.1f} h"
    if size >= 10_000:
        return f"{value / 1000:,.1f} s"
    return f"{value:,.{0 if size >= 20 or size == 0 else 1 if size >= 1 else 2}f} ms"


def percent(share: float) -> str:
    return f"{share:.1%}" if 0 < abs(share) < 0.0095 else f"{share:.0%}"


def size(nbytes: float) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >= 1 << shift:
            return f"{nbytes / (1 << shift):.1f} {unit}"
    return f"{nbytes:.0f} B"


def rate(bits_per_second: float) -> str:
    if bits_per_second >= 999.5e6:
        return f"{round(bits_per_second / 1e9, 1):g} Gbit/s"
    return f"{bits_per_second / 1e6:.3g} Mbit/s"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shortened(text: str, limit: int) -> str:
    """Long text loses its middle, since a path or an error message often has its point at the end."""
    if len(text) <= limit:
        return text
    half = (limit - 5) // 2
    return f"{text[:half]} ... {text[-half:]}"


def printable(text: object, limit: int = 2000) -> str:
    """Text from a run folder, with anything that a terminal would obey written as an escape."""
    shown = str(text)
    return escaped(shown if len(shown) <= limit else shown[: limit - 3] + "...")
