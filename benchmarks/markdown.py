"""Formats figures and tables for the benchmarks' reports."""

import statistics
from collections.abc import Sequence

SPEED_HEADER = "tok/s: median (range)"


def summary(values: Sequence[float]) -> str:
    """Format values as their median, followed by their range if there are several."""
    digits = 1 if min(values) >= 10 else 2
    median, low, high = (f"{statistic(values):.{digits}f}" for statistic in (statistics.median, min, max))
    return f"{median} ({low} to {high})" if len(values) > 1 else median


def against(ratio: float, target: float) -> str:
    """Format a ratio, followed by the least that it should be."""
    return f"{ratio:.2f}× ({target:g}×{', MISSED' if ratio < target else ''})"


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in ruled)
