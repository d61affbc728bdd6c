"""Estimates how long a step takes with more rows, to decide how many draft tokens are worth verifying."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from typing import Self

from engine.programs.program import bucket
from engine.scheduling.sharing import SHARED_CHUNK_TOKENS

KNOTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)  # The curve's corners, in rows.
PRIOR_ROW_COST = 0.1  # Of each extra row, in one-row steps. It is low, so that wide steps get tried and measured.
MIN_GAIN, UNIT_GAIN = 0.1, 0.3  # How far one measurement moves a knot (at least), and the one-row time.
FADING = 0.001  # How far a plain step moves the knots back to their priors, so that slow widths are tried again.
MAX_STEPS_UNCHECKED, MAX_ERROR = 48, 1.25  # How often a plain step is timed, and how far off it may be.
PASS_MARGIN = 1.2  # Allows for the chance that another pass's own token is wrong.


class Pace:
    """A curve of step time against rows, learnt from the steps that run.

    The curve is linear between its knots, the row counts in `KNOTS`, and in units of a one-row step. Steps without
    draft tokens measure that unit, and steps with them measure the curve's shape.
    """

    def __init__(self, prior_row_cost: float = PRIOR_ROW_COST, delay_weight: float = 1.0) -> None:
        """`delay_weight` is how many times over the time that drafting adds to a step must be earned back."""
        self._prior_row_cost, self.delay_weight = prior_row_cost, delay_weight
        self._priors = [1 + prior_row_cost * (rows - 1) for rows in KNOTS]
        self._costs, self._visits = list(self._priors), [0] * len(KNOTS)
        self._checked_costs = list(self._priors)
        self._unit_s = self._pass_s = 0.0
        self._seen_rows: set[int] = set()
        self._streams = self._steps_to_check = 0

    @cached_property
    def beside_prompts(self) -> Self:
        """The curve for steps that also read a chunk of prompts, whose rows it does not count.

        It is learnt apart, since verifying there also reruns the chunk's recurrent layers. A delay slows the prompts as
        much as the streams, so it counts twice: the streams must gain a larger share of speed than the prompts lose.
        """
        return type(self)(1 / (2 * SHARED_CHUNK_TOKENS), delay_weight=2.0)

    @property
    def is_ready(self) -> bool:
        """Whether step times can be predicted: a recent step without draft tokens took about the time expected.

        It lapses after `MAX_STEPS_UNCHECKED` steps, or when the number of jobs changes. Nothing is drafted without it.
        """
        return self._steps_to_check > 0

    def step_s(self, rows: int) -> float:
        """Return the expected time of a step with this many rows."""
        index, share = _between_knots(rows)
        return self._unit_s * (self._costs[index] + share * (self._costs[index + 1] - self._costs[index]))

    def nodes_worth_verifying(self, streams: int, chances: Iterable[float], drafting_s: float = 0.0) -> int:
        """Return how many draft tokens, taken from the likeliest down, give the most expected tokens a second.

        `streams` is the number of jobs in the step, and `chances` has each token's chance of acceptance, in that order.
        It is read only for as long as more tokens could do better. A step also takes `drafting_s`, however wide it is.
        """
        step_s, weight = self.step_s, self.delay_weight
        plain_s = step_s(streams)
        fixed_s = plain_s + weight * (drafting_s - plain_s)  # A step costs this, and `weight` times its own time.
        best, best_rate, tokens = 0, streams / (fixed_s + weight * plain_s), float(streams)
        for rows, chance in enumerate(chances, streams + 1):
            tokens += chance
            if (rate := tokens / (fixed_s + weight * step_s(rows))) > best_rate:
                best, best_rate = rows - streams, rate
            elif all(
                tokens + chance * (more - rows) <= best_rate * (fixed_s + weight * step_s(more))
                for more in KNOTS[bisect_right(KNOTS, rows) :]
            ):
                break
        return best

    def min_chance(self, streams: int, chances: Sequence[float], passes: int) -> float:
        """Return how likely a job's draft so far must be to be accepted, for drafting one more position to pay.

        So far the model has run `passes` times, and `chances` has each draft token's chance. Another position costs a
        pass, and a row for each of the `streams` jobs. It pays if it raises the expected tokens a second.
        """
        rows = streams * (1 + len(chances))
        tokens_per_s = (1 + sum(chances)) / (self.step_s(rows) + passes * self._pass_s)
        rows_s = (self.step_s(rows + 2 * streams) - self.step_s(rows)) / 2
        return PASS_MARGIN * self.delay_weight * (self._pass_s + rows_s) * tokens_per_s

    def learn_pass(self, seconds: float) -> None:
        """Update the moving average of the time that the draft model takes to draft one position."""
        self._pass_s = _towards(self._pass_s, seconds, UNIT_GAIN) if self._pass_s else seconds

    def learn_step(self, streams: int, rows: int, seconds: float) -> None:
        """Update the curve of step time against rows from a decode step of `streams` jobs and `rows` rows in all.

        A step without draft tokens rescales the whole curve, and any other reshapes it. The first step of each program
        size is ignored. A change in `streams`, or a time far from the expected, can make `is_ready` false.
        """
        self._steps_to_check = self._steps_to_check - 1 if streams == self._streams else 0
        self._streams = streams
        if bucket(rows) not in self._seen_rows:  # Its program may have been built just now.
            self._seen_rows.add(bucket(rows))
        elif not self._unit_s:
            self._unit_s = seconds / (1 + self._prior_row_cost * (rows - 1))
        elif rows == streams:
            self._check_unit(seconds / self.step_s(rows))
        elif seconds * MAX_ERROR < self._unit_s:  # More rows cannot cost less than one.
            self._steps_to_check = 0
        else:
            self._reshape(rows, seconds / self.step_s(rows))

    def _check_unit(self, ratio: float) -> None:
        """Move the estimated time of a one-row step part of the way by `ratio`, a plain step's time over the expected.

        If the ratio is near 1, `is_ready` is renewed, and the curve of time against rows fades a little towards its
        prior. Otherwise `is_ready` becomes false, and the curve's changes since the last call are undone, since they
        were measured in the wrong unit.
        """
        if 1 / MAX_ERROR < ratio < MAX_ERROR:
            self._unit_s, self._steps_to_check = self._unit_s * ratio**UNIT_GAIN, MAX_STEPS_UNCHECKED
            faded = zip(self._costs, self._priors, strict=True)
            self._checked_costs = [cost + FADING * (prior - cost) for cost, prior in faded]
        else:
            self._unit_s, self._steps_to_check = self._unit_s * ratio**0.5, 0
        self._costs = list(self._checked_costs)

    def _reshape(self, rows: int, ratio: float) -> None:
        """Move the step-time curve towards a step of `rows` rows that took `ratio` times the expected time.

        The two knots (the curve's corners) around `rows` move, and the others are then made consistent with them.
        """
        index, share = _between_knots(rows)
        for knot, weight in ((index, 1 - share), (index + 1, min(share, 1))):
            if knot > 0 and weight > 0:
                self._visits[knot] += 1
                before = self._costs[knot]
                self._costs[knot] = _towards(before, before * ratio, weight * max(1 / self._visits[knot], MIN_GAIN))
                self._spread(knot)

    def _spread(self, knot: int) -> None:
        """Make the step-time curve consistent with its cost at `KNOTS[knot]` rows, which has just changed.

        The measured knots are clamped against it, so that more rows never cost less in all, nor more for each row. Any
        other goes on the line between its measured neighbours, or beyond the last, on the line from one row through it.
        """
        cost, rows = self._costs[knot], KNOTS[knot]
        costs, last_rows, last_cost = [1.0], 1, 1.0
        for other_rows, other_cost, visits in zip(KNOTS, self._costs, self._visits, strict=True):
            if visits:
                scaled = cost * other_rows / rows
                least, most = (cost, scaled) if cost < scaled else (scaled, cost)
                other_cost = max(min(other_cost, most), least, 1)
                slope = (other_cost - last_cost) / (other_rows - last_rows)
                while KNOTS[len(costs)] < other_rows:
                    costs.append(last_cost + slope * (KNOTS[len(costs)] - last_rows))
                costs.append(other_cost)
                last_rows, last_cost = other_rows, other_cost
        slope = (last_cost - 1) / (last_rows - 1)
        self._costs = costs + [1 + slope * (more - 1) for more in KNOTS[len(costs) :]]


@cache
def _between_knots(rows: int) -> tuple[int, float]:
    """Return the index of the last of `KNOTS` at or below `rows`, and the fraction of the way to the next one.

    From the last knot on, the last interval is used, so the fraction is 1 or more.
    """
    index = min(bisect_right(KNOTS, rows), len(KNOTS) - 1) - 1
    return index, (rows - KNOTS[index]) / (KNOTS[index + 1] - KNOTS[index])


def _towards(value: float, measured: float, gain: float) -> float:
    """Return `value` times (`measured` / `value`) ** `gain`, with that ratio first clamped to between 1/2 and 2."""
    return float(value * min(max(measured / value, 0.5), 2) ** gain)
