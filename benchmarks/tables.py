"""Formats results as Markdown."""

import statistics
from collections.abc import Sequence

from benchmarks.machine import Limits
from benchmarks.markdown import SPEED_HEADER, against, summary, table
from benchmarks.measures import FLOOR, FLOOR_TARGET, PARKADE, Measure
from benchmarks.results import Comparison, Overhead, Result, Results
from benchmarks.speculation.records import Speculation
from benchmarks.speculation.report import speculation_parts
from engine.units import GIB


def heading(results: Results) -> str:
    """Return the lines that describe the machine and the engines."""
    lines = [f"{results.processor}; threads: {results.threads}; rounds: {results.rounds}.", _limits([results.limits])]
    if results.card:
        lines.insert(0, f"On the card: {results.card}.")
    engines = ({PARKADE: results.parkade} if results.parkade else {}) | results.peers
    return "\n".join([*lines, *(f"{name} is {description}." for name, description in engines.items())])


def section(result: Result) -> str:
    """Return one result's title, table and notes."""
    match result:
        case Comparison():
            parts = _comparison_parts(result)
        case Speculation():
            parts = speculation_parts(result)
        case Overhead():
            parts = [_overhead_table(result)]
    return "\n\n".join([f"\n{result.title}", *filter(None, parts)])


def overview(results: Results) -> str:
    """Return one table of all the models that were timed by rows, or an empty string unless there are several."""
    comparisons = [each for each in results.comparisons if any(measure.is_one_step for measure in each.measures)]
    if len(comparisons) < 2:
        return ""
    labels = list(dict.fromkeys(measure.label for each in comparisons for measure in each.measures))
    peers = list(dict.fromkeys(peer for each in comparisons for peer in each.peers))
    rows = [["model", *labels]]
    for each in comparisons:
        cells = {measure.label: _ratios(each, measure, peers) for measure in each.measures}
        rows.append([each.title, *(cells.get(label, "") for label in labels)])
    return f"\nParkade's speed over that of {' / '.join(peers)}\n\n{table(rows)}\n"


def _ratios(comparison: Comparison, measure: Measure, peers: Sequence[str]) -> str:
    ours, others = comparison.speeds(measure, PARKADE), [comparison.speeds(measure, peer) for peer in peers]
    return " / ".join(f"{statistics.median(ours) / statistics.median(each):.2f}" if each else "–" for each in others)


def _comparison_parts(comparison: Comparison) -> list[str]:
    notes = [*(f"{peer} failed: {reason}" for peer, reason in comparison.failures.items()), *comparison.notes]
    if not comparison.measures:
        return notes
    header = [SPEED_HEADER, PARKADE, "share of limit"]
    header += [cell for peer in comparison.peers for cell in (peer, "ratio (target)")]
    rows = [_row(comparison, measure) for measure in comparison.measures]
    notes += [_limits(comparison.limits), f"A decode step reads {comparison.work.step_bytes() / 1e6:,.1f} MB."]
    if memory := comparison.memory:
        notes.append(
            f"Within a budget of {memory.budget_bytes / GIB:.2f} GiB, Parkade's ledger peaked at "
            f"{memory.ledger_peak_bytes / GIB:.2f} GiB and its resident size at "
            f"{memory.resident_peak_bytes / GIB:.2f} GiB."
        )
    return [table([header, *rows, *_step_cost_rows(comparison)]), _floor_table(comparison), "\n".join(notes)]


def _row(comparison: Comparison, measure: Measure) -> list[str]:
    ours, (share, binding) = comparison.speeds(measure, PARKADE), comparison.share_of_limit(measure)
    cells = [measure.label, summary(ours), f"{share:.0%} of {binding}"]
    for peer in comparison.peers:
        if theirs := comparison.speeds(measure, peer):
            ratio = statistics.median(ours) / statistics.median(theirs)
            cells += [summary(theirs), against(ratio, measure.target_beside(peer))]
        else:
            cells += ["failed" if peer in comparison.failures else "", ""]
    return cells


def _floor_table(comparison: Comparison) -> str:
    """Return a table of each decode's share of its floor. Each round is held against the floor of that round."""
    rows = []
    for measure in comparison.measures:
        if floor := comparison.speeds(measure, FLOOR):
            shares = [100 * ours / most for ours, most in zip(comparison.speeds(measure, PARKADE), floor, strict=True)]
            rows.append([measure.label, summary(floor), summary(shares)])
    header = ["the floor", f"{FLOOR}, tok/s", f"Parkade's share, % ({FLOOR_TARGET:.0%} excuses a missed ratio)"]
    return table([header, *rows]) if rows else ""


def _step_cost_rows(comparison: Comparison) -> list[list[str]]:
    """Return a row that compares a batched decode step's time with a single stream's, if both were measured."""
    by_name = {measure.name: measure for measure in comparison.measures}
    if not (alone := by_name.get("decode")) or not (batched := by_name.get("streams")):
        return []
    cells = [f"time of {batched.streams}-row step / 1-row step"]
    for engine in (PARKADE, *comparison.peers):
        one, many = comparison.speeds(alone, engine), comparison.speeds(batched, engine)
        cost = f"{batched.streams * statistics.median(one) / statistics.median(many):.2f}" if one and many else ""
        cells += [cost, ""]
    return [cells]


def _overhead_table(overhead: Overhead) -> str:
    rows = [["time", "median (range)", "mean", "unit", "target"]]
    for each in overhead.figures:
        target = f"under {each.target:g}{', MISSED' if statistics.median(each.samples) >= each.target else ''}"
        rows.append([each.label, summary(each.samples), summary([statistics.mean(each.samples)]), each.unit, target])
    return table(rows)


def _limits(readings: Sequence[Limits]) -> str:
    read = summary([each.read_bytes_per_s / 1e9 for each in readings])
    multiplied = summary([each.int8_operations_per_s / 1e9 for each in readings])
    return f"The machine reads {read} GB/s, and peaks at {multiplied} int8 GOP/s with {readings[0].instruction}."
