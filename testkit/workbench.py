"""Runs single operations on a device. Every operand lies between guard bytes, which show a write out of bounds."""

import ctypes

import numpy as np

from engine.backends.batch import Batch
from engine.backends.cpu.device import CpuDevice
from engine.backends.device import Bindings
from engine.backends.oracle import OracleDevice
from engine.backends.oracle.device import in_terms
from engine.files import Tensor
from engine.memory.ledger import Item, Ledger
from engine.memory.pages import Page, Slab
from engine.programs.kv_config import EXACT
from engine.programs.operands import BLOCK_VALUES, Extent, Format, Matrix, PagedKV, Vector
from engine.programs.ops import scratch_of
from engine.programs.program import Program, Shape
from engine.units import ceil_div, round_up
from testkit.models.llama import random_blocks

GUARD_BYTES = 4096
POISON = 0xFF  # Reads as not-a-number in every float type, so a stray read spoils the result.
PROCESS = ctypes.CDLL(None)


class Weights:
    """Random weights, each in a lease of its own."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.contents = {}

    def matrix(self, block_type, rows, columns, blocks=None):
        matrix = Matrix(Tensor("test", block_type, (rows, columns), 0), len(self.contents), GUARD_BYTES)
        self.contents[matrix] = random_blocks(block_type, rows, columns, self.rng) if blocks is None else blocks
        return matrix

    def vector(self, values):
        vector = Vector(np.asarray(values, np.float32), len(self.contents), GUARD_BYTES)
        self.contents[vector] = vector.source.view(np.uint8)[None]
        return vector

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)


def paged_kv(heads, head_dim, kv_config=EXACT):
    return PagedKV(heads, head_dim, GUARD_BYTES, kv_config)


class Bench:
    def __init__(self, device, weights=None):
        self.device = device
        self.ledger = Ledger("bench", 2**40, 4096)
        self.guarded = []
        self.weights = []
        self.inputs = None
        if nbytes := device.footprint.fixed_sizes(0).get(Item.INPUTS):
            self.inputs = self._lease([(0, nbytes)]).buffer
        for weight, content in (weights.contents if weights else {}).items():
            buffer = self._lease([(weight.offset, weight.nbytes)]).buffer
            buffer.write(weight.offset, np.zeros(weight.nbytes, np.uint8))  # As a fresh one is, for a panel's padding.
            device.upload(weight, np.split(content, [64]) if len(content) > 64 else [content], buffer)
            self.weights.append(buffer)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for lease, spans in self.guarded:
            _sanitizer("unpoison", lease.buffer.address, lease.nbytes)
            outside = lease.buffer.read(0, lease.nbytes)
            for offset, nbytes in spans:
                outside[offset : offset + nbytes] = POISON
            self.ledger.release(lease)
            assert (outside == POISON).all(), "a kernel wrote outside its operands"

    def pages(self, kv, tokens):
        """Pages that have never been written hold not-a-number."""
        leases = [self._lease([(kv.offset, kv.nbytes)]) for _ in range(ceil_div(tokens, kv.kind.page_tokens))]
        return [Page(Slab(lease, []), 0) for lease in leases]

    def recurrent(self, state):
        """A sequence's lease, which also begins as not-a-number."""
        return self._lease([(state.offset, state.nbytes)])

    def history(self, tokens):
        """A lease that holds a sequence's output, for its penalties."""
        lease = self._lease([(0, 4 * len(tokens))])
        lease.buffer.write(0, np.array(tokens, np.int32).view(np.uint8))
        return lease

    def run(self, ops, inputs, batch, temporaries=()):
        """Run `ops` on f32 `inputs`, and return what the last one wrote."""
        counts = {Extent.ROWS: len(batch.rows), Extent.OUTPUTS: len(batch.sampling_rows)}
        spans, end = {}, 0
        for rows in dict.fromkeys(rows for op in ops for rows in scratch_of(op)):
            spans[rows] = (round_up(end + GUARD_BYTES, 256), counts[rows.extent] * rows.row_bytes)
            end = sum(spans[rows])
        offsets = {rows: offset for rows, (offset, _) in spans.items()}
        shape = Shape.holding(len(batch.rows), len(batch.sampling_rows))
        program = Program(shape, ops, offsets, round_up(end + GUARD_BYTES, 256), temporaries=temporaries)
        workspace = (program.scratch_bytes, self.device.footprint.workspace_bytes(program))
        scratch = self._lease([*spans.values(), workspace]).buffer
        for rows, values in inputs.items():
            scratch.write(offsets[rows], np.ascontiguousarray(values, np.float32).ravel().view(np.uint8))
        self.device.run(program, Bindings(scratch, dict(enumerate(self.weights)), self.inputs), batch)

        out, self._scratch, self._spans = ops[-1].out, scratch, spans
        result = self.read(out)
        if out.format is Format.BLOCKS and not isinstance(self.device, OracleDevice):
            result = result.reshape(-1, counts[out.extent], out.terms).transpose(1, 2, 0)
            if out.terms == 2 and isinstance(self.device, CpuDevice):
                evens_and_odds = result["values"].copy().view(np.int16).transpose(0, 2, 3, 1)
                integers = evens_and_odds.reshape(len(result), -1, BLOCK_VALUES).astype(np.int32)
                return in_terms(integers, result["scale"][:, 0], 2)
        return result.reshape(counts[out.extent], -1)

    def read(self, rows):
        """The values of any scratch operand after the last `run`."""
        return self._scratch.read(*self._spans[rows]).view(rows.format.value)

    def _lease(self, spans):
        [lease] = self.ledger.take(Item.SCRATCH, [max(map(sum, spans)) + GUARD_BYTES])
        self.ledger.allocate(self.device.allocate)
        lease.buffer.write(0, np.full(lease.nbytes, POISON, np.uint8))
        lease.buffer.read(0, 1)  # So that the write has completed before the guards go up.
        _sanitizer("poison", lease.buffer.address, lease.nbytes)
        for offset, nbytes in spans:
            _sanitizer("unpoison", lease.buffer.address + offset, nbytes)
        self.guarded.append((lease, spans))
        return lease


def chain(tokens, start=0):
    """A batch for operations that keep no state."""
    batch = Batch()
    batch.add_sequence([], start, list(tokens))
    return batch


def run_on(device, weights, ops, inputs, batch, temporaries=()):
    with Bench(device, weights) as bench:
        return bench.run(ops, inputs, batch, temporaries)


def beside_oracle(device, weights, ops, inputs, batch):
    return [run_on(each, weights, ops, inputs, batch) for each in (device, OracleDevice())]


def assert_close(actual, expected, tolerance=2e-6):
    """Within a share of the largest expected value."""
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def _sanitizer(verb, address, nbytes):
    if mark := getattr(PROCESS, f"__asan_{verb}_memory_region", None):
        mark(ctypes.c_void_p(address), ctypes.c_size_t(nbytes))
