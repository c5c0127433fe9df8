"""Large numbers, for people."""

import math


def in_units(number: float, unit: str = "B") -> str:
    """As in `27.8 GB`."""
    power = min(5, int(math.log10(max(number, 1))) // 3)
    return f"{number / 1000**power:,.{1 if power else 0}f} {' kMGTP'[power].strip()}{unit}"


def in_bytes(number: float) -> str:
    return f"{in_units(number)} ({round(number):,} bytes)"


def rounded(number: float, digits: int = 2) -> str:
    """Two digits are more than an estimate knows."""
    return f"{float(f'{number:.{digits}g}'):,.12g}"


def in_hours(hours: float) -> str:
    """A third digit, since plans are compared by it, and no exponent for a job of seconds."""
    return rounded(hours, 3) if hours >= 0.01 else f"{max(hours, 0.0001):.4f}"
