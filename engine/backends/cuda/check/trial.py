"""Runs a shrunken copy of some operations on the card and in the oracle, and finds the first launch that differs.

After each launch, the oracle's results are replaced with the card's. Rounding errors therefore never accumulate, and
each launch is judged on exactly the inputs that it had.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate, groupby
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from engine.backends.batch import Batch
from engine.backends.cuda.check import batches, comparison, deepseek, sampling
from engine.backends.cuda.check.comparison import Array
from engine.backends.cuda.check.excerpts import caches_written, stores_into
from engine.backends.cuda.check.miniature import Miniature
from engine.backends.cuda.check.weights import RandomWeights
from engine.backends.cuda.footprint import INPUT_BYTES, CudaFootprint
from engine.backends.cuda.launch import Launch
from engine.backends.cuda.launches import launches_of
from engine.backends.cuda.tiles import Choices
from engine.backends.device import Bindings
from engine.backends.oracle.device import OracleStep
from engine.memory.host import HostBuffer
from engine.memory.ledger import Buffer, Item, Lease, Ledger
from engine.memory.pages import Page, Slab
from engine.programs import deepseek_ops, ops
from engine.programs.operands import ALIGNMENT_BYTES, Extent, Format, Matrix, PagedVectors, Recurrent, Rows, Vector
from engine.programs.program import Program, Shape
from engine.units import round_up

if TYPE_CHECKING:
    from engine.backends.cuda.device import CudaDevice

MAX_ROWS = 67  # Enough to fill a tile and begin another.
MAX_SAMPLED_ROWS = 8
NOT_A_NUMBER = 0xFF  # Any float type reads as NaN if all its bytes have this value.

Operand = TypeVar("Operand")


class Disagreement(NamedTuple):
    """The result of a check in which the card's output differed from the NumPy oracle's.

    It lists the kernel launches that may be at fault, and gives the error as a multiple of the allowed tolerance.
    """

    # The launches with the wrong result, and then those that wrote their unchecked inputs: KV or a deferred norm.
    suspects: Sequence[Launch]
    error: float  # In units of the tolerance.


class _Memory(NamedTuple):
    """The scratch, KV pages, penalties' history and recurrent states of one kernel test, on the card or the host.

    On the card they are views of one allocation.
    """

    scratch: Lease
    pages: Lease
    history: Lease
    states: Sequence[Lease]


def laid_out(operations: Sequence[ops.Op], shape: Shape, live_rows: int) -> Program:
    """Return a program in which no scratch is reused, so that every value can be read after its launch.

    Each piece of scratch has room for only `live_rows` rows, whatever the shape.
    """
    pieces = list(dict.fromkeys(rows for op in operations for rows in ops.scratch_of(op)))
    *offsets, end = accumulate((round_up(live_rows * rows.row_bytes, ALIGNMENT_BYTES) for rows in pieces), initial=0)
    return Program(shape, operations, dict(zip(pieces, offsets, strict=True)), end)


class _Oracle(OracleStep):
    def __init__(self, program: Program, scratch: Buffer, batch: Batch, weights: RandomWeights) -> None:
        super().__init__(program, Bindings(scratch, {}), batch)
        self._weights = weights

    def vector(self, vector: Vector) -> Array:
        return self._weights.vector(vector)

    def matrix(self, matrix: Matrix, chosen_rows: list[int] | None = None) -> Array:
        return self._weights.matrix(matrix, chosen_rows)


class Trial:
    """One start-up test: it runs shrunken operations on the card, and compares each result with the oracle's."""

    def __init__(self, miniature: Miniature, shape: Shape, real_temporaries: Iterable[Rows]) -> None:
        self.miniature = miniature
        is_sampled = any(isinstance(op, ops.Sample | ops.TopK) for op in miniature.ops)
        self._rows = min(shape.rows, MAX_SAMPLED_ROWS if is_sampled else MAX_ROWS)
        temporaries = {miniature.copies[rows] for rows in real_temporaries}
        self.program = replace(laid_out(miniature.ops, shape, self._rows), temporaries=temporaries)
        stores = [op for kv in caches_written(miniature.ops) for op in stores_into(kv)]
        context_tokens = batches.filled_tokens(stores)
        self._filling = laid_out(stores, Shape.holding(context_tokens, 0), context_tokens)
        self.worst_error = 0.0

    def card_bytes(self, ledger: Ledger) -> int:
        """Return the bytes that running this trial will lease from the card's ledger."""
        return ledger.charge(INPUT_BYTES) + ledger.charge(self.miniature.weight_bytes + sum(self._sizes()))

    def run(self, device: "CudaDevice", ledger: Ledger, launches: Sequence[Launch]) -> Disagreement | None:
        """Run `launches`, which must come from `self.program`, on the card with random inputs and weights.

        Return the first mismatch with the oracle, or None. The test's memory is leased from `ledger` meanwhile.
        `worst_error` is set to the largest error that passed.
        """
        self._device, self._rng = device, np.random.default_rng(0)
        self._weights = RandomWeights(self.miniature.weights, self.program.ops, self._rng)
        with self._leased(ledger), np.errstate(all="ignore"):
            writers = self._fill_pages(device.choices)
            found = self._compare(launches, self._batches(), writers)
            # A rollback reruns the recurrent operations on a tree's accepted tokens, so test that as well.
            if not found and all(_operands(op, Recurrent) for op in self.program.ops):
                found = self._compare(launches, [*map(batches.after_acceptance, self._batches())], writers)
            for error in sampling.FILTER_ERRORS if any(isinstance(op, ops.Sample) for op in self.program.ops) else ():
                found = found or self._compare(launches, self._batches(), writers, error)
        return found

    def _sizes(self) -> list[int]:
        workspace_bytes = CudaFootprint().workspace_bytes
        scratch_bytes = max(each.scratch_bytes + workspace_bytes(each) for each in (self.program, self._filling))
        page_bytes = (batches.FILLED_PAGES + batches.EMPTY_PAGES) * self.miniature.page_bytes
        history_bytes = batches.HISTORY_TOKENS * np.int32().nbytes
        sizes = [scratch_bytes, page_bytes, history_bytes, *[self.miniature.recurrent_bytes] * batches.MAX_SEQUENCES]
        return [round_up(max(nbytes, 1), ALIGNMENT_BYTES) for nbytes in sizes]

    @contextmanager
    def _leased(self, ledger: Ledger) -> Iterator[None]:
        """Lease the trial's memory and upload its weights, and release the memory on exit.

        The card's scratch and pages start as NaN, so that a read of unwritten memory shows in the results.
        """
        from engine.backends.cuda.buffers import CardBuffer

        sizes, weight_bytes = self._sizes(), self.miniature.weight_bytes
        inputs, whole = ledger.take(Item.SCRATCH, [INPUT_BYTES, weight_bytes + sum(sizes)])
        try:
            ledger.allocate(self._device.allocate)
            assert isinstance(whole.buffer, CardBuffer)
            for weight in self.miniature.weights:
                self._device.upload(weight, _slices(self._weights.raw(weight)), whole.buffer)
            whole.buffer.write(weight_bytes, np.full(sum(sizes), NOT_A_NUMBER, np.uint8))
            parts = map(whole.buffer.part, accumulate(sizes, initial=weight_bytes))
            self._card = _memory([Lease(Item.SCRATCH, *each) for each in zip(sizes, parts, strict=False)])
            self._host = _memory([Lease(Item.SCRATCH, size, HostBuffer(Lease(Item.SCRATCH, size))) for size in sizes])
            self._bindings = Bindings(self._card.scratch.buffer, {0: whole.buffer}, inputs.buffer)
            yield
        finally:
            ledger.release(inputs)
            ledger.release(whole)

    def _pages(self, memory: _Memory) -> list[Page]:
        indices = range(batches.FILLED_PAGES + batches.EMPTY_PAGES)
        return [Page(Slab(memory.pages, []), index * self.miniature.page_bytes) for index in indices]

    def _batches(self) -> list[Batch]:
        """Return two equal batches: the first refers to the card's memory, and the second to the oracle's."""
        outputs = min(self._rows, self.program.shape.outputs)
        return [
            batches.trial_batch(
                self.program.ops, self._rows, outputs, self._pages(memory), memory.states, memory.history
            )
            for memory in (self._card, self._host)
        ]

    def _fill_pages(self, choices: Choices) -> dict[object, list[Launch]]:
        """Store the same random keys and values in the first pages, on the card and in the oracle, as context.

        Return the launches that stored them, by each layer's KV cache. Only caches that the test itself writes are
        filled.
        """
        writers: dict[object, list[Launch]] = defaultdict(list)
        if self._filling.ops:
            card_batch, host_batch = (
                batches.filling_batch(self._filling.ops, self._pages(each)) for each in (self._card, self._host)
            )
            oracle = _Oracle(self._filling, self._host.scratch.buffer, host_batch, self._weights)
            self._randomise_inputs(oracle)
            for launch in launches_of(self._filling, choices):
                self._device.run_unchecked(launch, self._bindings, card_batch)
                for op in launch.sources:
                    oracle.run(op)
                    writers[op.out].append(launch)
        return writers

    def _randomise_inputs(self, oracle: _Oracle) -> None:
        """Give the card and `oracle` the same random inputs, in the float scratch that is read before it is written.

        The rest of the card's scratch is reset to NaN.
        """
        program, seen = oracle.program, set[object]()
        self._card.scratch.buffer.write(0, np.full(self._card.scratch.nbytes, NOT_A_NUMBER, np.uint8))
        for op in program.ops:
            for rows in _read_by(op):
                if rows not in seen and rows.format in (Format.F32, Format.F16, Format.INDICES):
                    values = oracle.scratch(rows)
                    values[:] = self._rng.standard_normal(values.shape, np.float32)
                    if len(values) > 2 and rows.format is Format.F32:
                        values[2] /= 256  # One row is made small, so that a norm's epsilon affects the result.
                    deepseek.make_valid(op, rows, oracle, self._rng)
                    self._card.scratch.buffer.write(program.offsets[rows], values.ravel().view(np.uint8))
            seen.update(ops.scratch_of(op))

    def _compare(
        self,
        launches: Sequence[Launch],
        both: Sequence[Batch],
        writers: dict[object, list[Launch]],
        filter_error: float | None = None,
    ) -> Disagreement | None:
        card_batch, host_batch = both
        oracle = _Oracle(self.program, self._host.scratch.buffer, host_batch, self._weights)
        self._randomise_inputs(oracle)
        self._randomise_states()
        self._randomise_vectors()
        finishers = {id(op): launch for launch in launches for op in launch.deferred}
        done = 0
        for _, together in groupby(launches, key=lambda launch: [*map(id, launch.sources)]):
            group = list(together)
            sources, errors = group[0].sources, [0.0]
            if filter_error and isinstance(op := sources[0], ops.Sample):
                seeded = sampling.with_telling_seeds(oracle.scratch(op.logits), host_batch, filter_error)
                card_batch.sampling_rows = host_batch.sampling_rows = seeded
            for launch in group:
                self._device.run_unchecked(launch, self._bindings, card_batch)
            done += len(sources)
            for index, op in enumerate(sources):
                oracle.run(op)
                errors += [*self._state_errors(op), *self._vector_errors(op)]
                if self._is_written(op, sources[index + 1 :], self.program.ops[done:]):
                    finisher = finishers.get(id(op))
                    factors = _norm_factors(finisher.deferred[0], oracle) if finisher else None
                    errors.append(self._adopt(op, oracle, comparison.tolerance_of(sources), factors))
                writers[op.out] += group
            if not (error := float(np.max(errors))) <= 1:
                # KV pages and a deferred norm's sums are checked only through their reader, so suspect their writers
                # too.
                caches = [kv for op in sources if isinstance(op, ops.Attend) for kv in (op.kv, op.kv.tail)]
                unseen = [*caches, *(op.out for op in group[0].deferred)]
                return Disagreement([*group, *(launch for each in unseen for launch in writers[each])], error)
            self.worst_error = max(self.worst_error, error)
        return None

    def _is_written(self, op: ops.Op, fused_after: Sequence[ops.Op], later: Sequence[ops.Op]) -> bool:
        """Whether the result of `op` must be in scratch when its launch ends, so that it can be compared.

        `fused_after` is the rest of the launch's operations, and `later` those of later launches. A result need not be
        stored if `fused_after` overwrites it or, unless it is a rope's or a norm of groups', is all that uses it.
        """
        if not isinstance(op.out, Rows) or any(op.out is each.out for each in fused_after):
            return False
        is_passed_on, is_needed = (
            any(op.out in ops.scratch_of(each) for each in rest) for rest in (fused_after, later)
        )
        # The oracle must store exactly the keys and values that the card did, or one might get another code.
        is_needed |= isinstance(op, ops.Rope | ops.NormRope | ops.NormGroups) or op.out not in self.program.temporaries
        return is_needed or not is_passed_on

    def _adopt(self, op: ops.Op, oracle: _Oracle, tolerance: float, norm_factors: Array | None) -> float:
        """Replace the oracle's result of `op` with the card's, and return the error, scaled so that 1 just passes.

        The card's rows are first multiplied by any `norm_factors`: the RMSNorm factors that it leaves to its next
        launch.
        """
        assert isinstance(op.out, Rows)
        expected, batch = oracle.scratch(op.out), oracle.batch
        actual = self._read(op, len(expected))
        if norm_factors is not None:
            for values in (actual["scale"], actual["scaled_sum"]) if op.out.format is Format.BLOCKS else [actual]:
                values *= norm_factors
        if isinstance(op, ops.Sample):
            sampling.allow_near_ties(oracle.scratch(op.logits), batch, actual, expected)
        elif isinstance(op, deepseek_ops.SelectEntries):
            deepseek.allow_near_ties(op, actual, oracle)
        rows = (
            [row for run in batch.runs for row in batch.visited(run)] if op.out.extent is Extent.ROWS else slice(None)
        )
        error = comparison.error_of(actual[rows], expected[rows], op.out, tolerance)
        expected[rows] = actual[rows]
        return error

    def _read(self, op: ops.Op, count: int) -> Array:
        def raw(rows: Rows) -> Array:
            return self._card.scratch.buffer.read(self.program.offsets[rows], count * rows.row_bytes)

        assert isinstance(op.out, Rows)
        plan = raw(op.plan).view(Format.PLAN.value) if isinstance(op, ops.Dispatch | ops.ExpertProduct) else None
        return comparison.in_oracle_order(raw(op.out), op.out, count, plan)

    def _randomise_states(self) -> None:
        for op in self.program.ops:
            for state in _operands(op, Recurrent):
                for on_card, on_host in zip(self._card.states, self._host.states, strict=True):
                    values = self._rng.standard_normal(state.length, np.float32)
                    on_host.buffer.write(state.offset, values.view(np.uint8))
                    on_card.buffer.write(state.offset, _in_other_order(op, values).view(np.uint8))

    def _state_errors(self, op: ops.Op) -> Iterator[float]:
        for state in _operands(op, Recurrent):
            for leases in zip(self._card.states, self._host.states, strict=True) if state.length else ():
                actual, expected = (each.buffer.read(state.offset, state.nbytes).view(np.float32) for each in leases)
                yield comparison.float_error(_in_other_order(op, actual), expected, comparison.FLOAT_TOLERANCE)

    def _randomise_vectors(self) -> None:
        """Fill every page of the operations' caches of vectors, whose layout is the same on the card and the host."""
        for cache in dict.fromkeys(each for op in self.program.ops for each in _operands(op, PagedVectors)):
            for page in self._pages(self._host):
                values = self._rng.standard_normal(cache.nbytes // 2, np.float32).astype(np.float16)
                for memory in (self._card, self._host):
                    memory.pages.buffer.write(page.offset + cache.offset, values.view(np.uint8))

    def _vector_errors(self, op: ops.Op) -> Iterator[float]:
        if isinstance(cache := op.out, PagedVectors):
            for page in self._pages(self._host):
                actual, expected = (
                    memory.pages.buffer.read(page.offset + cache.offset, cache.nbytes).view(np.float16).astype(float)
                    for memory in (self._card, self._host)
                )
                yield comparison.float_error(actual, expected, comparison.F16_TOLERANCE)


def _operands(op: ops.Op, kind: type[Operand]) -> list[Operand]:
    return [each for each in vars(op).values() if isinstance(each, kind)]


def _memory(leases: Sequence[Lease]) -> _Memory:
    return _Memory(leases[0], leases[1], leases[2], leases[3:])


def _slices(rows: Array) -> list[Array]:
    return np.split(rows, range(256, len(rows), 256))


def _read_by(op: ops.Op) -> list[Rows]:
    is_in_place = isinstance(op, ops.Rope | ops.SwiGLU | ops.GLU | ops.SoftCap | ops.GateHeads | ops.GatedNorm)
    is_in_place |= isinstance(
        op, ops.Activate | ops.InsertImages | deepseek_ops.UpdateStreams | deepseek_ops.AttendVectors
    )
    updates_out = is_in_place or getattr(op, "accumulate", False)
    return [rows for name, rows in vars(op).items() if isinstance(rows, Rows) and (name != "out" or updates_out)]


def _in_other_order(op: ops.Op, state: Array) -> Array:
    """Convert recurrent state between the card's layout and the oracle's, in either direction.

    A DeltaNet head's state is [value][key] on the card and [key][value] in the oracle. Any other state is the
    same on both.
    """
    if not isinstance(op, ops.DeltaRule):
        return state
    return state.reshape(-1, op.head_dim, op.head_dim).swapaxes(1, 2).ravel()


def _norm_factors(norm: ops.Op, oracle: _Oracle) -> Array:
    """Return an RMSNorm's factor for each row, 1 / sqrt(mean of squares + epsilon), from the oracle's input to it.

    A norm that is fused into matmuls stores its results without this factor. See kernels/norm.cuh.
    """
    assert isinstance(norm, ops.Norm)
    factors: Array = 1 / np.sqrt(np.square(oracle.values(norm.x)).mean(axis=1, keepdims=True) + norm.epsilon)
    return factors
