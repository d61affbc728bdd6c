"""What changes from one step to the next. The record layouts are shared with the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.memory.ledger import Lease
from engine.memory.pages import Page


class Row(NamedTuple):
    token: int
    position: int
    slot: int  # Where in its sequence's pages its keys and values go. Differs from `position` only in a tree.
    parent: int  # The row that it follows, or -1 if it follows what its sequence already holds.
    first_page: int  # Where its sequence's pages begin in `Batch.pages`.


class Run(NamedTuple):
    """The rows of one sequence."""

    first_row: int
    rows: int
    is_tree: bool
    last_position: int  # The highest.
    recurrent: Lease | None  # Kernels are given its address.


class Draw(NamedTuple):
    """How one output row's token is picked. The random number is a function of the seed and the row's position."""

    seed: int
    row: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    first_adjustment: int
    adjustment_count: int


class Adjustment(NamedTuple):
    """Bias and penalties of one token: its logit is divided by `penalty` (multiplied, if negative), then shifted."""

    token: int
    penalty: float
    shift: float


ROW = np.dtype([(name, "i4") for name in Row._fields])
RUN = np.dtype(list(zip(Run._fields, ["i4", "i4", "i4", "i4", "u8"], strict=True)), align=True)
DRAW = np.dtype(list(zip(Draw._fields, ["u8", "i4", "f4", "i4", "f4", "f4", "i4", "i4"], strict=True)), align=True)
ADJUSTMENT = np.dtype(list(zip(Adjustment._fields, ["i4", "f4", "f4"], strict=True)))


@dataclass
class Batch:
    """Some rows of some sequences. Prefill, decode and a tree of drafted tokens differ only in their parents."""

    rows: list[Row] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    pages: list[Page] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    adjustments: list[Adjustment] = field(default_factory=list)

    def add_sequence(
        self,
        pages: Sequence[Page],
        stored: int,
        tokens: Sequence[int],
        parents: Sequence[int] | None = None,
        recurrent: Lease | None = None,
    ) -> None:
        """Continue a sequence whose state holds `stored` tokens. `parents` index `tokens`; by default, a chain."""
        first_row, first_page = len(self.rows), len(self.pages)
        self.pages += pages
        for index, token in enumerate(tokens):
            parent = index - 1 if parents is None else parents[index]
            if parent < 0:
                position, parent_row = stored, -1
            else:
                position, parent_row = self.rows[first_row + parent].position + 1, first_row + parent
            self.rows.append(Row(token, position, stored + index, parent_row, first_page))
        rows = self.rows[first_row:]
        is_tree = any(row.slot != row.position for row in rows)
        assert not (is_tree and recurrent), "recurrent state follows one line of rows, and cannot branch"
        if rows:
            self.runs.append(Run(first_row, len(rows), is_tree, max(row.position for row in rows), recurrent))

    def packed_runs(self) -> NDArray[np.void]:
        return np.array([(*run[:-1], run.recurrent.buffer.address if run.recurrent else 0) for run in self.runs], RUN)
