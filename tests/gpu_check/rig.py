"""What the stages share: a model on the card, steps that can be run again and again, and tables."""

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from engine.programs.batch import Batch, Draw
from engine.programs.operands import PAGE_TOKENS
from engine.programs.program import Shape
from engine.startup import WARM_UP_ROWS
from engine.tuning import tune
from engine.units import ceil_div
from tests.support.reader import Reader


class Rig(Reader):
    def warm_up(self):
        self.device.warm_up(self.model.program(Shape(rows, rows)) for rows in WARM_UP_ROWS)

    def tune(self):
        tune(self.division, self.pools, [self.device], self.runner)

    def streams(self, count, tokens):
        """State for this many sequences, full of noise, so that a step can begin at any depth with no prefill."""
        noise = np.random.default_rng(0).standard_normal(self.model.page_bytes // 2, np.float32).astype(np.float16)
        streams = [self.holdings[len(self.holdings)][0] for _ in range(count)]
        for held in streams:
            self.pool.grow(held, ceil_div(tokens, PAGE_TOKENS))
        self.runner.back()
        for held in streams:
            for page in held.pages:
                page.slab.lease.buffer.write(page.offset, noise.view(np.uint8))
        self.rewind(streams)
        return streams

    def rewind(self, streams):
        """Steps advance recurrent state, so one that is run again gives the same bits only after this."""
        noise = np.resize(np.random.default_rng(0).standard_normal(4099, np.float32), self.model.recurrent_bytes // 4)
        for lease in filter(None, (held.recurrent for held in streams)):
            lease.buffer.write(0, noise.view(np.uint8))

    def batch(self, streams, depth, rows_each=1, outputs=None, **sampling):
        """The last `outputs` rows are sampled: by default all of them, and greedily."""
        batch = Batch()
        for held in streams:
            first = depth + len(batch.rows)
            tokens = [7919 * index % self.model.vocabulary_size for index in range(first, first + rows_each)]
            pages = held.pages[: ceil_div(depth + rows_each, PAGE_TOKENS)]
            batch.add_sequence(pages, depth, tokens, recurrent=held.recurrent)
        rows, greedy = len(batch.rows), Draw(0, 0, 0, 0, 1, 0, 0, 0)
        sampled = range(0 if outputs is None else rows - outputs, rows)
        batch.draws = [greedy._replace(row=row, **sampling) for row in sampled]
        return batch

    def program(self, batch):
        return self.model.program(Shape.holding(len(batch.rows), len(batch.draws)))

    def run(self, batch):
        """One step, as the runner takes it. Returns the picks."""
        program = self.program(batch)
        self.pool.lease_scratch(program.shape)
        self.runner.back()
        self.device.run(program, self.runner.bindings(), batch)
        return self._read(batch, self.model.picks) if batch.draws else None

    def logits(self, batch):
        """Of the step that has just run. Bits that are not numbers could agree and prove nothing."""
        logits = self._read(batch, self.model.logits)
        assert np.isfinite(logits).all() and logits.std() > 0, "the logits are constant, or not finite"
        return logits

    def _read(self, batch, rows):
        nbytes = len(batch.draws) * rows.row_bytes
        return self.pool.scratch.buffer.read(self.program(batch).offsets[rows], nbytes).view(rows.format.value)


def print_table(headings, rows):
    table = Table(*headings, box=box.MARKDOWN, show_edge=False)
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=200, markup=False, highlight=False).print(table)
