"""Builds the batches on which the start-up check tests kernels, mixing kinds of sequence and sampling settings."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from engine.backends.batch import Batch, Bias, Penalties, SamplingRow, path_to
from engine.memory.ledger import Lease
from engine.memory.pages import Page, Window
from engine.programs import ops
from engine.programs.deepseek_ops import AttendVectors, RouteBySoftplus
from engine.programs.dflash_ops import EmbedCandidates
from engine.programs.kv_config import PAGE_TOKENS
from engine.programs.operands import Paged, PagedKV, PageKind
from engine.units import ceil_div

FILLED_PAGES, EMPTY_PAGES, MAX_SEQUENCES = 5, 5, 4
HISTORY_TOKENS = 2048
TREE = (-1, 0, 0, 1, 2)
SAMPLINGS = (  # Temperature, top-k, top-p and min-p.
    (0.7, 40, 0.9, 0.02),
    (0.0, 0, 1.0, 0.0),
    (1.5, 0, 1.0, 0.0),
    (1.0, 0, 0.8, 0.0),
    (2.0, 5, 1.0, 0.0),
    (1.0, 0, 1.0, 0.1),
)


class _Sequence(NamedTuple):
    pages: list[int]
    computed_tokens: int
    rows: int
    parents: Sequence[int] | None = None

    def indices(self, page_tokens: int) -> list[int]:
        """Return the pages that the sequence needs. Of longer pages it takes every other."""
        return self.pages[:: page_tokens // PAGE_TOKENS][: ceil_div(self.computed_tokens + self.rows, page_tokens)]


def _sequences(rows: int, allows_tree: bool, has_tail: bool) -> list[_Sequence]:
    """Return up to four test sequences with `rows` rows in all.

    They are one row with a long context; from 8 rows a draft tree, or a chain unless `allows_tree`; from 16 a new
    prompt; and a prefill chunk with any rows left. The long context repeats a few pages of random keys and values, so
    that every block among which attention splits a context gets some of it. If the cache `has_tail`, the tree
    and the chunk have more context, so that they read quantised pages too, and more of them in their later rows.
    """
    # Each page's repeats are kept together, so that attention's running maximum can still rise late in the context.
    repeated = [0] * 7 + [1] * 14 + [3] * 21 + [4] * 22 + [0, 1]
    deep = _Sequence([*repeated, 2], len(repeated) * PAGE_TOKENS + 7, 1)
    older = [1, 3, 3, 0, 1, 4] if has_tail else []
    tree = _Sequence([*older, 3, 5], (len(older) + 1) * PAGE_TOKENS - 2, len(TREE), TREE if allows_tree else None)
    new = _Sequence([6], 0, 3)
    chosen = [deep, *([tree] if rows >= 8 else []), *([new] if rows >= 16 else [])]
    if left := rows - sum(each.rows for each in chosen):
        chosen.append(_Sequence([*older, 0, 4, 7, 8, 9], (len(older) + 2) * PAGE_TOKENS - 3, left))
    return chosen


def _caches(operations: Sequence[ops.Op]) -> list[Paged]:
    caches = [kv for op in operations for kv in vars(op).values() if isinstance(kv, Paged)]
    return caches + [kv.tail for kv in caches if isinstance(kv, PagedKV) and kv.tail]


def _page_tables(
    operations: Sequence[ops.Op], pages: Sequence[Page], indices: Callable[[int], Sequence[int]], computed_tokens: int
) -> tuple[list[Page], dict[PageKind, Window]]:
    """Return a sequence's pages without a window, and those for each kind of the operations' caches that has one.

    `indices` gives their places in `pages`, for pages of so many tokens. For a window they count from the end, so that
    a kernel which reads the wrong page table gets other pages.
    """
    own, windows = indices(PAGE_TOKENS), {}
    for kv in _caches(operations):
        kind, places = kv.kind, indices(kv.kind.page_tokens if isinstance(kv, PagedKV) else PAGE_TOKENS)
        if kind.table:
            sinks, dropped = kind.sink_pages, kind.dropped_pages(computed_tokens)
            windows[kind] = Window([pages[-1 - at] for at in [*places[:sinks], *places[sinks + dropped :]]], dropped)
        else:
            own = places
    return [pages[at] for at in own], windows


def trial_batch(
    operations: Sequence[ops.Op],
    rows: int,
    outputs: int,
    pages: Sequence[Page],
    states: Sequence[Lease | None],
    history: Lease | None = None,
) -> Batch:
    """Return a test batch for these operations: `rows` rows of up to four sequences, of which `outputs` are sampled.

    `states` has each sequence's recurrent state. The same operations and counts always give the same tokens and
    sampling settings, so the card and the oracle can each have a copy in their own `pages`, `states` and `history`.
    It fills `history` with tokens for the penalties to count.
    """
    rng, batch = np.random.default_rng(rows), Batch()
    allows_tree = not any(isinstance(op, ops.Attend) and op.kv.kv_config.sees_ahead for op in operations)
    allows_tree &= not any(isinstance(op, AttendVectors) and op.sees_ahead for op in operations)
    tables = [op.table.rows for op in operations if isinstance(op, ops.Embed | EmbedCandidates)]
    tables += [op.table.length // op.out.width for op in operations if isinstance(op, RouteBySoftplus) and op.table]
    table_rows = min(tables, default=1)
    has_tail = any(kv.kind.sink_pages for kv in _caches(operations))
    for sequence, state in zip(_sequences(rows, allows_tree, has_tail), states, strict=False):
        own, windows = _page_tables(operations, pages, sequence.indices, sequence.computed_tokens)
        tokens = rng.integers(0, table_rows, sequence.rows).tolist()
        batch.add_sequence(
            own,
            sequence.computed_tokens,
            tokens,
            sequence.parents,
            state,
            advances=not sequence.parents,
            windows=windows,
        )
    if any(isinstance(op, ops.InsertImages) or (isinstance(op, ops.Angles) and op.row_pairs) for op in operations):
        for index, row in list(enumerate(batch.rows))[::2]:
            batch.rows[index] = row._replace(rope_shift=-(row.position // 2), image_row=index % 5, image_column=index)

    vocabulary = next((op.logits.width for op in operations if isinstance(op, ops.Sample)), 1)
    batch.masks = [rng.integers(0, 2**32, ceil_div(vocabulary, 32), np.uint32) | np.uint32(1)]
    for width in (op.out.width for op in operations if isinstance(op, ops.MaskedMatMul)):
        words = rng.integers(0, 2**32, ceil_div(width, 32), np.uint32)
        words[1::3] = 0  # These panels are skipped, unless the step has a row without a mask.
        batch.masks = [words]
    biased = rng.permutation(vocabulary)[: vocabulary // 3].tolist()
    batch.biases = [Bias(token, float(token % 5 - 2)) for token in biased]
    # A selector pairs an output with the one before it only if that is its parent, so it needs them in order.
    is_ascending = any(isinstance(op, EmbedCandidates) for op in operations)
    for output, index in enumerate(range(rows - outputs, rows)[:: 1 if is_ascending else -1]):
        sampling = SamplingRow(output, index, *SAMPLINGS[output % len(SAMPLINGS)], 0, 0, wants_logprob=output % 4 < 3)
        batch.sampling_rows.append(sampling._replace(bias_count=len(biased), mask=0) if output % 4 < 2 else sampling)
    if history and any(isinstance(op, ops.Sample) for op in operations):
        _add_penalties(batch, history, vocabulary, rng)
    return batch


def _add_penalties(batch: Batch, history: Lease, vocabulary: int, rng: np.random.Generator) -> None:
    """Give penalties to two sampled rows in three, with each row's sequence known only up to its first row."""
    history.buffer.write(0, rng.integers(0, vocabulary, HISTORY_TOKENS, np.int32).view(np.uint8))
    batch.rows = [row._replace(token=row.token % vocabulary) for row in batch.rows]
    penalties = []
    for output, sampling in enumerate(batch.sampling_rows):
        run = next(run for run in reversed(batch.runs) if run.first_row <= sampling.row)
        recent, stored_count = rng.integers(0, vocabulary, 100).tolist(), min(vocabulary, HISTORY_TOKENS)
        penalties.append(Penalties(1.5, -1, 2, run.computed_tokens + 1, recent, 30, stored_count, history))
        batch.sampling_rows[output] = sampling._replace(penalties=output if output % 3 < 2 else -1)
    batch.penalties = penalties


def after_acceptance(batch: Batch) -> Batch:
    """Return the batch that writes recurrent state for the accepted rows of a test batch.

    In a draft tree those are the path to its last node, and in any other sequence all the rows.
    """
    paths = [path_to(len(TREE) - 1, TREE) if run.is_tree else range(run.rows) for run in batch.runs]
    return batch.with_accepted(paths, [row.token for row in batch.rows])


def filled_tokens(operations: Sequence[ops.Op]) -> int:
    """Return how many tokens fill FILLED_PAGES of the longest pages of these operations' KV caches."""
    return FILLED_PAGES * max((kv.kind.page_tokens for kv in _caches(operations)), default=PAGE_TOKENS)


def filling_batch(operations: Sequence[ops.Op], pages: Sequence[Page]) -> Batch:
    """Return a batch of one new sequence whose rows fill the first FILLED_PAGES pages with test keys and values."""
    batch, tokens = Batch(), filled_tokens(operations)
    own, windows = _page_tables(operations, pages, lambda page_tokens: range(tokens // page_tokens), 0)
    batch.add_sequence(own, 0, [0] * tokens, windows=windows)
    return batch
