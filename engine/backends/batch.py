"""Defines the Batch, which holds the inputs that change from step to step. The kernels read the same record layouts."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, repeat, starmap
from struct import Struct
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from engine.memory.ledger import Lease
from engine.memory.pages import Page, PageAddresses, Window
from engine.programs.operands import PageKind
from engine.protocol.constraint import Mask
from engine.protocol.images import PromptImages
from engine.protocol.request import BIAS

REPEAT_WINDOW_TOKENS = 64  # The sampling kernels have this too.

Record = TypeVar("Record", bound=tuple[Any, ...])


class Row(NamedTuple):
    """One token of a step, with its position, the KV slot that it writes, its parent row and its sequence's pages."""

    token: int
    position: int
    slot: int  # The index in the sequence's KV cache to write to. It differs from `position` only in a tree.
    parent: int  # The row that this one follows, or -1 if it follows the sequence's computed tokens.
    first_page: int  # Where the sequence's pages begin in each of the batch's page tables.
    last_position: int  # The last position that attention with `sees_ahead` sees: by default, the run's highest.
    rope_shift: int = 0  # What rope adds to `position`. It is negative in and after an image, with M-RoPE.
    image_row: int = -1  # Where an image's token lies in the grid of its span. The row is -1 for text.
    image_column: int = 0


class Run(NamedTuple):
    """The consecutive rows of a batch that belong to one sequence, with that sequence's recurrent state.

    Recurrent layers process `visits` rows. In a chain these are the run's first rows, in order. For a draft tree they
    are listed in `Batch.visits` as paths from the root, one after another, so a row may be processed more than once.
    """

    first_row: int
    rows: int
    is_tree: bool
    computed_tokens: int  # This is also the position of the first row.
    last_position: int  # The highest position of any of the rows.
    first_visit: int  # Where a tree's visits begin in `Batch.visits`: paths from the root, one after another.
    visits: int
    advances: bool  # Whether the step updates the stored recurrent state.
    recurrent: Lease | None  # The sequence's recurrent state. Kernels are given its address.


class SamplingRow(NamedTuple):
    """The sampling settings for one row of logits. draws.py says how the seed is used."""

    seed: int
    row: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    first_bias: int
    bias_count: int
    mask: int = -1  # An index into `Batch.masks`, or -1 if every token is allowed.
    # Whether to compute the sampled token's log-probability, from the unadjusted logits. That costs extra passes.
    wants_logprob: bool = False
    penalties: int = -1  # An index into `Batch.penalties`, or -1 if there are none.


class Bias(NamedTuple):
    """What is added to one token's logit, after the penalties."""

    token: int
    shift: float


class Penalties(NamedTuple):
    """One sequence's penalties, with the tokens that they apply to. All of its rows share this record.

    For a row, the draft tokens on its path count as the end of the output. If a token is among the last 64, its logit
    is divided by `repeat` (or multiplied, if the logit is negative). If it is in the output n times, and n is not 0,
    `presence + frequency * n` is then subtracted.
    """

    repeat: float
    presence: float
    frequency: float
    known_tokens: int  # The length of the prompt and the output. Rows from this position on are draft tokens.
    recent: Sequence[int]  # The last of those tokens. `repeat` sees no others.
    unstored_count: int  # How many of the last of `recent` are output that is not in `history`.
    stored_count: int = 0  # How many tokens of output are in `history`.
    history: Lease | None = None  # The start of the output as int32, on the device that samples.


# These use `struct` and not NumPy, whose code would be slow here: each step evicts it from the processor's caches.
ROW, RUN, SAMPLING_ROW, SAMPLED_TOKEN = Struct("9i"), Struct("8iQ"), Struct("Qififf5i"), Struct("if")
PENALTIES = Struct("3f5iQ")
Biases = Sequence[Bias] | NDArray[np.void]  # An array has the type BIAS.


@dataclass
class Batch:
    """The inputs of one step: rows (tokens) from one or more sequences, with their pages and sampling settings.

    Prefill, decode and a tree of draft tokens all use this form, and differ only in the rows' parents.
    """

    rows: list[Row] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    visits: list[int] = field(default_factory=list)
    pages: list[Page | None] = field(default_factory=list)  # Page table 0. None pads it to the length of the others.
    window_pages: dict[tuple[int, int], Page] = field(default_factory=dict)  # By page table, and index in it.
    sampling_rows: list[SamplingRow] = field(default_factory=list)
    biases: Biases = field(default_factory=list)
    masks: Sequence[Mask] = ()
    penalties: Sequence[Penalties] = ()
    page_addresses: PageAddresses = field(default_factory=PageAddresses, compare=False)  # Steps may share it.

    @property
    def table_pages(self) -> int:
        """The length of each page table."""
        return len(self.pages)

    def page(self, table: int, index: int) -> Page | None:
        """Return the page at `index` of a page table, or None if it is behind a window."""
        return self.window_pages.get((table, index)) if table else self.pages[index]

    def add_sequence(
        self,
        pages: Sequence[Page],
        computed_tokens: int,
        tokens: Sequence[int],
        parents: Sequence[int] | None = None,
        recurrent: Lease | None = None,
        *,
        advances: bool = True,
        windows: Mapping[PageKind, Window] | None = None,
    ) -> None:
        """Add a Run with a row for each of `tokens`, continuing a sequence that has `computed_tokens` in its state.

        `parents` gives each token's parent as an index into `tokens`, or -1 for the root. By default the tokens form a
        chain. `advances` says whether the step updates the recurrent state, which a tree must not do. `windows` has
        the sequence's pages of the kinds with a window. Without tokens, nothing is added.
        """
        if not tokens:
            return
        first_row, first_page, first_visit = len(self.rows), len(self.pages), len(self.visits)
        self.pages += pages
        for kind, window in windows.items() if windows else ():
            start, sinks = first_page + window.dropped_pages, kind.sink_pages
            for index, page in enumerate(window.pages):
                self.window_pages[kind.table, index + (first_page if index < sinks else start)] = page
            self.pages += [None] * (start + len(window.pages) - len(self.pages))
        if len(tokens) == 1:  # A fast path, since every decode step takes it.
            self.rows.append(Row(tokens[0], computed_tokens, computed_tokens, -1, first_page, computed_tokens))
            self.runs.append(
                Run(first_row, 1, False, computed_tokens, computed_tokens, first_visit, 1, advances, recurrent)
            )
            return
        chain = range(-1, len(tokens) - 1)
        parents = chain if parents is None else parents
        if parents is chain or parents == [*chain]:
            positions = [*range(computed_tokens, computed_tokens + len(tokens))]
        else:
            positions = []
            for parent in parents:
                positions.append(computed_tokens if parent < 0 else positions[parent] + 1)
        last_position = max(positions)
        parent_rows = [-1 if parent < 0 else first_row + parent for parent in parents] if first_row else parents
        shared = map(repeat, (first_page, last_position, *Row._field_defaults.values()))
        self.rows += from_columns(Row, tokens, positions, count(computed_tokens), parent_rows, *shared)
        is_tree, visits = last_position < computed_tokens + len(tokens) - 1, len(tokens)
        if is_tree and recurrent:
            assert not advances and positions.count(computed_tokens) == 1, (
                "recurrent state cannot branch, so a tree needs one root and must not advance it"
            )
            for leaf in sorted({*range(len(tokens))} - {*parents}):
                self.visits += (first_row + index for index in path_to(leaf, parents))
            visits = len(self.visits) - first_visit
        run = Run(
            first_row, len(tokens), is_tree, computed_tokens, last_position, first_visit, visits, advances, recurrent
        )
        self.runs.append(run)

    def place_images(self, first_row: int, images: PromptImages | None, *, is_causal: bool) -> None:
        """Mark which rows of the last sequence, from `first_row` on, are images', and give all their rope positions.

        With `is_causal`, no row sees ahead except within its own image, even in a layer with `sees_ahead`.
        """
        for index, row in enumerate(self.rows[first_row:], first_row):
            position, span = row.position, images and images.span_at(row.position)
            shift, place, last_position = images.rope_shift(position) if images else 0, (-1, 0), position
            if images and span:
                place, last_position = divmod(position - span.start, span.columns), span.stop - 1
                shift -= position - span.start if images.has_grid_rope else 0
            assert not is_causal or last_position <= row.last_position, "a step ends within a bidirectional image"
            self.rows[index] = Row(*row[:5], last_position if is_causal else row.last_position, shift, *place)

    def with_accepted(self, paths: Sequence[Sequence[int]], tokens: Sequence[int]) -> "Batch":
        """Return the batch for the program that runs after verification, and writes state for the accepted tokens only.

        `paths` lists each sequence's accepted rows, counted from its first row. They get consecutive KV slots, and are
        the only rows that advance recurrent state. The other rows stay in the batch, in the slots after those. `tokens`
        has a token for each row of the whole batch, to replace its own. No row is sampled.
        """
        accepted = Batch(pages=self.pages, window_pages=self.window_pages, page_addresses=self.page_addresses)
        for run, path in zip(self.runs, paths, strict=True):
            rows = slice(run.first_row, run.first_row + run.rows)
            _, positions, slots, *others = zip(*self.rows[rows], strict=True)
            if [*path] != [*range(len(path))]:
                slot_of = dict(zip(dict.fromkeys([*path, *range(run.rows)]), count(run.computed_tokens)))
                slots = tuple(slot_of[index] for index in range(run.rows))
            accepted.rows += from_columns(Row, tokens[rows], positions, slots, *others)
            accepted.runs.append(Run(*run[:5], len(accepted.visits), len(path), True, run.recurrent))
            accepted.visits += [run.first_row + index for index in path]
        return accepted

    def visited(self, run: Run) -> Sequence[int]:
        """Return the indices of the rows that a recurrent layer processes for one sequence, in order.

        A draft tree is processed as one path from the root after another, so an index may repeat.
        """
        if run.is_tree:
            return self.visits[run.first_visit : run.first_visit + run.visits]
        return range(run.first_row, run.first_row + run.visits)

    def packed(self) -> tuple[bytes, ...]:
        """Return the batch as C arrays, in the order of the fields of the kernels' Step struct.

        They are the rows, runs, visits, sampling rows, page addresses, biases, masks, penalties and recent tokens.
        """
        runs = [RUN.pack(*run[:-1], run.recurrent.buffer.address if run.recurrent else 0) for run in self.runs]
        return (
            b"".join(starmap(ROW.pack, self.rows)),
            b"".join(runs),
            array("i", self.visits).tobytes() if self.visits else b"",
            b"".join(starmap(SAMPLING_ROW.pack, self.sampling_rows)),
            self._page_tables(),
            np.asarray(self.biases, BIAS).tobytes() if len(self.biases) else b"",
            np.array(self.masks, np.uint32).tobytes() if self.masks else b"",
            *(self._packed_penalties() if self.penalties else (b"", b"")),
        )

    def _packed_penalties(self) -> tuple[bytes, bytes]:
        """Return the penalties' records, and their recent tokens, one sequence's after another."""
        records, tokens = [], array("i")
        for *settings, recent, unstored_count, stored_count, history in self.penalties:
            address = history.buffer.address if history else 0
            records.append(PENALTIES.pack(*settings, len(tokens), len(recent), unstored_count, stored_count, address))
            tokens.extend(recent)
        return b"".join(records), tokens.tobytes()

    def _page_tables(self) -> bytes:
        """Return the addresses in all the page tables, one table after another, with 0 where there is no page."""
        first_table = self.page_addresses.packed(self.pages)
        if not self.window_pages:
            return first_table
        table_pages, last_table = self.table_pages, max(self.window_pages)[0]
        addresses = array("Q", first_table + bytes(last_table * len(first_table)))
        for (table, index), page in self.window_pages.items():
            addresses[table * table_pages + index] = page.address
        return addresses.tobytes()


def from_columns(kind: type[Record], *columns: Iterable[Any]) -> Iterator[Record]:
    """Return named tuples from a column for each of their fields, until the shortest ends.

    It is several times faster than calling `kind`, whose constructor is Python code.
    """
    return map(tuple.__new__, repeat(kind), zip(*columns, strict=False))


def path_to(node: int, parents: Sequence[int]) -> list[int]:
    """Return the indices of the nodes on the path from a tree's root to `node`, both included."""
    path = []
    while node >= 0:
        path.append(node)
        node = parents[node]
    return path[::-1]
