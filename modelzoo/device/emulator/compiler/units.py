"""Large numbers, for people."""

import math


def in_units(number: float, unit: str = "B") -> str:
    """As in `27.8 GB`."""
    power = min(5, int(math.log10(max(number, 1))) // 3)
    return f"{number / 1000**power:,.{1 if power else 0}f} {' kMGTP'[power].strip()}{unit}"


def in_bytes(number: float) -> str:
    return f"{in_units(number)} ({round(number):,} bytes)"
