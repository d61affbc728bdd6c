"""What the stages share: a model on the card, steps that can be run again and again, and tables."""

import tempfile
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from engine.backends.batch import Batch, SamplingRow
from engine.backends.cuda.launches import launches_of
from engine.files import cache
from engine.loading.startup import WARM_UP_ROWS, tune
from engine.programs import ops
from engine.programs.kv_config import PAGE_TOKENS
from engine.programs.program import Purpose, Shape
from engine.units import ceil_div
from testkit import emulator
from testkit.reader import Reader
from testkit.tiles import tuning_any_size
from tools.gpu_check import REHEARSING

# Each node's parent, in a tree such as a block draft gives: a chain of eight, and alternatives near the root.
TREE_PARENTS = (-1, 0, 1, 2, 3, 4, 5, 6, 0, 0, 1, 1, 2, 8, 10, 3)


class Rig(Reader):
    def warm_up(self):
        self.device.warm_up(self.model.program(Shape(rows, rows)) for rows in WARM_UP_ROWS)

    def tune(self):
        tune(self.partition, self.pools, [self.device], self.runner)

    def tune_as_at_start(self):
        self.warm_up()
        tune_as_at_start(self.partition, self.pools, self.device, self.runner)

    def streams(self, count, tokens, step_tokens=None):
        """State for this many sequences, full of noise, so that a step can begin at any depth with no prefill.

        With `step_tokens`, windows hold only what a step needs that writes the last so many tokens.
        """
        step_tokens = step_tokens or tokens
        streams = [self.holdings[len(self.holdings)][0] for _ in range(count)]
        for held in streams:
            self.pool.grow(held, self.pool.page_pools.pages_for(tokens, step_tokens))
            held.slide_windows(tokens - step_tokens)
        self.runner.allocate()
        for kind, nbytes in self.model.page_bytes.items():
            noise = np.random.default_rng(0).standard_normal(nbytes // 2, np.float32).astype(np.float16)
            for held in streams:
                for page in held.windows[kind].pages if kind.window_tokens else held.pages:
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
            batch.add_sequence(pages, depth, tokens, recurrent=held.recurrent, windows=held.windows)
        rows, greedy = len(batch.rows), SamplingRow(0, 0, 0, 0, 1, 0, 0, 0)
        sampled = range(0 if outputs is None else rows - outputs, rows)
        batch.sampling_rows = [greedy._replace(row=row, **sampling) for row in sampled]
        return batch

    def tree(self, streams, depth):
        """Return a step that verifies a drafted tree of 16 nodes for one stream."""
        [held], batch, nodes = streams, Batch(), len(TREE_PARENTS)
        chain = self.batch(streams, depth, nodes)
        tokens, batch.sampling_rows = [row.token for row in chain.rows], chain.sampling_rows
        batch.add_sequence(
            chain.pages, depth, tokens, TREE_PARENTS, held.recurrent, advances=False, windows=held.windows
        )
        return batch

    def program(self, batch):
        purpose = Purpose.PLAIN if batch.runs[0].advances else Purpose.VERIFY
        return self.model.program(Shape.holding(len(batch.rows), len(batch.sampling_rows), purpose))

    def launches(self, batch):
        return launches_of(self.program(batch), self.device.choices)

    def launch(self, launches):
        """Queue some launches of the step that ran last. They read its inputs."""
        self.device._launch_all(launches, self.runner.bindings().inputs.address)

    def capture(self, launches):
        return self.device.card.capture(partial(self.launch, launches))

    def run(self, batch):
        """One step, as the runner takes it. Returns the picks."""
        program = self.program(batch)
        self.pool.lease_scratch(program.shape)
        self.runner.allocate()
        self.device.run(program, self.runner.bindings(), batch)
        return self._read(batch, self.model.sampled_tokens) if batch.sampling_rows else self.device.wait()

    def logits(self, batch):
        """Of the step that has just run. Bits that are not numbers could agree and prove nothing."""
        logits = self.raw_logits(batch)
        assert np.isfinite(logits).all() and logits.std() > 0, "the logits are constant, or not finite"
        return logits

    def raw_logits(self, batch):
        return self._read(batch, self.model.logits)

    def _read(self, batch, rows):
        nbytes = len(batch.sampling_rows) * rows.row_bytes
        return self.pool.scratch.buffer.read(self.program(batch).offsets[rows], nbytes).view(rows.format.value)


@contextmanager
def _pretending_to_time():
    with tuning_any_size(), emulator.install().skipping_kernels():
        yield


def tune_as_at_start(partition, pools, device, runner):
    """Choose tiles afresh, as a model's first start does, without touching the user's cache."""
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(cache, "root", lambda: Path(folder)),
        _pretending_to_time() if REHEARSING else nullcontext(),
    ):
        tune(partition, pools, [device], runner)


def products_of(launch):
    """Return the dense products that a launch does, whatever else is fused with them."""
    return [op for op in launch.sources if isinstance(op, ops.MatMul)]


def describe_launch(launch):
    """Return its kernel and, for products, the shape of their matrices."""
    if products := products_of(launch):
        return f"{launch.kernel} {'+'.join(str(op.weight.rows) for op in products)}x{products[0].weight.columns}"
    experts = [op for op in launch.sources if isinstance(op, ops.ExpertProduct)]
    return f"{launch.kernel} {experts[0].out.width}x{experts[0].weight.columns}" if experts else launch.kernel


def print_table(headings, rows):
    table = Table(*headings, box=box.MARKDOWN, show_edge=False)
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=200, markup=False, highlight=False).print(table)
