"""Defines the Runner, which allocates a model's leased memory, loads its weights and runs its programs."""

import mmap
import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.backends.batch import SAMPLED_TOKEN, Batch, Biases, Penalties, SamplingRow
from engine.backends.cpu.quantising import quantised_to_q8_0
from engine.backends.device import Bindings, Device
from engine.backends.expert_copies import ExpertCopies
from engine.errors import DeviceLost, ModelFileError, StateSpoiled
from engine.files import ModelFile, Tensor
from engine.files.blocks import BF16, F16, I32
from engine.files.model_file import SLICE_BYTES
from engine.memory.ledger import Buffer, Item, Lease
from engine.memory.pages import PageAddresses
from engine.memory.pool import Holding, MemoryPool
from engine.models.partition import MAIN, Partition, Segment
from engine.parallel import for_each
from engine.programs.operands import PANEL_ROWS, Matrix, Rows, Weight
from engine.programs.ops import Dispatch
from engine.programs.program import Purpose, Shape
from engine.protocol.constraint import Mask
from engine.protocol.images import PromptImages

_NOT_STREAMED = nullcontext()


class Feed(NamedTuple):
    """One sequence's input to a step: the `tokens` to run, after the `computed_tokens` that are already in its state.

    `holdings` has the sequence's KV pages and recurrent state on each device. `parents` gives each token's parent in a
    draft tree, or is None for a chain. `advances` says whether the step updates the recurrent state.
    """

    holdings: Sequence[Holding]
    computed_tokens: int
    tokens: Sequence[int]
    parents: Sequence[int] | None = None
    advances: bool = True
    images: PromptImages | None = None


class Runner:
    """Allocates a model's leases, loads its weights and runs its programs, on each device that holds part of it.

    A site is an index into `pools` and `devices`. The methods block, so they must be called off the event loop.
    """

    def __init__(self, partition: Partition, pools: Sequence[MemoryPool], devices: Sequence[Device]) -> None:
        self.model, self._partition, self._pools, self._devices = partition.model, partition, pools, devices
        self._sites = list(zip(pools, devices, strict=True))
        self._expert_copies = ExpertCopies(partition.host_experts, pools, devices)
        # By site, with the count of changes at which each was built.
        self._bindings: dict[int, tuple[int, Bindings]] = {}
        self._page_addresses = [PageAddresses() for _ in pools]
        self._places: dict[tuple[Shape, Rows], tuple[int, int]] = {}  # The site and offset of each result read.
        self.device_s = 0.0  # The total time that the devices have spent running programs.
        self._queued_at_s: float | None = None  # When the program began whose results are about to be waited for.

    def load(self, advance: Callable[[int], object] = lambda nbytes: None) -> None:
        """Lease and allocate the weights and each device's permanent buffers, and load the weights from the file.

        A draft's weights that can be parked are not leased. After any error, such as a MemoryError, all the weights are
        released. `advance` reports progress: any loading thread may call it, with the bytes of a weight group just
        loaded.
        """
        try:
            for pool in self._pools:
                pool.lease_fixed()
                pool.lease_weights()
            self.allocate()
            self._fill(advance)
        except BaseException:
            for pool in self._pools:
                pool.release_weights()
            raise

    def allocate(self, only: Container[Lease] | None = None) -> None:
        """Allocate memory for the granted leases that have none yet, or for those of them that are in `only`.

        No weights are loaded. Raise MemoryError if the system refuses even once the expert cache is gone, and
        DeviceLost if weights that are still to be loaded are in a file that has changed.
        """
        for pool, device in self._sites:
            for file in {pool.shard.weight_groups[index].file for index in pool.unloaded}:
                with _device_lost_if_file_changed():
                    file.verify()  # Checked this early so that a request can still be told to retry.
            _allocate(pool, device, only)

    def fill(self) -> None:
        """Load from the model file any weights whose memory has been allocated but not yet filled.

        Raise DeviceLost if the file has changed or cannot be read.
        """
        if any(pool.unloaded for pool in self._pools):
            with _device_lost_if_file_changed():
                self._fill(lambda nbytes: None)

    def checksum_parked(self) -> None:
        """Read from the file, and discard, the weights that have no lease, so that their checksums are recorded.

        If the file's timestamps change later, the checksums show whether its contents changed too.
        """
        buffer = _slice_buffer()
        for pool in self._pools:
            for index, group in pool.shard.weight_groups.items():
                if index not in pool.weights:
                    for weight in group.weights:
                        for _ in _slices(group.file, weight, buffer):
                            pass

    def _fill(self, advance: Callable[[int], object]) -> None:
        """Load from the file, in parallel, the weight groups that have memory but are not loaded yet.

        Any loading thread may call `advance`, with the bytes of a group that it has just loaded.
        """
        for pool, device in self._sites:
            if pool.unloaded:
                # The largest go first, or one thread would be left to read the output matrix alone at the end.
                sizes = {index: pool.shard.weight_groups[index].nbytes for index in pool.unloaded}
                largest_first = sorted(sizes, key=sizes.__getitem__, reverse=True)
                for_each(partial(_fill_group, pool, device, advance), largest_first, device.loading_threads)
        self._expert_copies.pin()

    def bindings(self, site: int = MAIN) -> Bindings:
        """Return the buffers that a program uses on a site: scratch, weights, and any that the batch is copied to.

        They are valid until a lease is next allocated or released.
        """
        pool = self._pools[site]
        built_at, bindings = self._bindings.get(site, (None, None))
        changes = pool.ledger.changes + self._expert_copies.changes
        if bindings is None or built_at != changes:
            weights = {index: lease.buffer for index, lease in pool.weights.items()}
            inputs, copies = pool.fixed_leases.get(Item.INPUTS), self._expert_copies.addresses()
            bindings = Bindings(self._scratch(site), weights, inputs.buffer if inputs else None, copies)
            self._bindings[site] = (changes, bindings)
        return bindings

    def followup_sites(self, shape: Shape) -> set[int]:
        """Return the sites that run a part of this shape's followup."""
        return {segment.site for segment in self._partition.segments(shape, followup=True)}

    def batches(
        self,
        feeds: Sequence[Feed],
        sampling_rows: Iterable[SamplingRow],
        biases: Biases = (),
        masks: Sequence[Mask] = (),
        penalties: Sequence[Penalties] = (),
        *,
        for_draft: bool = False,
    ) -> list[Batch]:
        """Build a step's batch for each site. Each has its own pages and state, and one has what sampling reads."""
        sampling_rows = list(sampling_rows)
        batches = [Batch(sampling_rows=sampling_rows, page_addresses=each) for each in self._page_addresses]
        if len(biases) or masks or penalties:
            sampler = next(batch for batch, pool in zip(batches, self._pools, strict=True) if pool.samples)
            sampler.biases, sampler.masks, sampler.penalties = biases, masks, penalties
        is_causal = self.model.has_bidirectional_images and not for_draft
        for holdings, computed_tokens, tokens, parents, advances, images in feeds:
            for batch, held in zip(batches, holdings, strict=True):
                batch.add_sequence(
                    held.pages,
                    computed_tokens,
                    tokens,
                    parents,
                    held.recurrent,
                    advances=advances,
                    windows=held.windows,
                )
                if images or is_causal:
                    batch.place_images(len(batch.rows) - len(tokens), images, is_causal=is_causal)
        return batches

    def shape_for(self, batches: Sequence[Batch], purpose: Purpose, admitted: Sequence[Shape]) -> Shape:
        """Return the shape (the capacity in rows and in sampled rows) of the program with which to run these batches.

        That is the smallest standard size that holds them, if its scratch fits in every device's lease. On a card it
        may not, as a smaller shape can need more scratch. It is then the first with this purpose that holds them in
        `admitted`, the shapes that the scratch was leased for. It streams experts if that one does.
        """
        tight = Shape.holding(len(batches[MAIN].rows), len(batches[MAIN].sampling_rows), purpose)
        if any(shape.is_streamed and shape.purpose is purpose for shape in admitted):
            tight = tight._replace(is_streamed=True)
        if all(pool.scratch and pool.scratch_bytes(tight) <= pool.scratch.nbytes for pool in self._pools):
            return tight
        holding = (shape for shape in admitted if shape.rows >= tight.rows and shape.outputs >= tight.outputs)
        return next(shape for shape in holding if shape.purpose is purpose)

    def run(self, shape: Shape, batches: Sequence[Batch], *, followup: bool = False) -> None:
        """Run a step's program, each part on its own device, copying activations between devices as needed.

        With `followup`, run instead the second program, which writes state for the accepted tokens. The devices' time
        is added to `device_s`. If memory runs out once recurrent state may have advanced, raise StateSpoiled, a
        MemoryError after which the step must not be retried.

        A card is not waited for if the program has output rows, since reading them waits. Nor is it after the target's
        followup, which runs on while the host prepares the next step, and whose time is therefore not counted.
        """
        segments = self._partition.segments(shape, followup=followup)
        has_advanced = followup and shape.purpose is Purpose.PLAIN and self.model.recurrent_bytes > 0
        row_count, output_count = len(batches[MAIN].rows), len(batches[MAIN].sampling_rows)
        is_left_running = followup and shape.purpose is not Purpose.DRAFT
        unawaited = segments[-1] if segments and (output_count or is_left_running) else None
        self._queued_at_s = None
        try:
            if not followup and self._partition.uses_expert_cache(shape):
                self._expert_copies.refill_caches()
            bindings = [self.bindings(site) for site in range(len(batches))]
            stream = self._expert_copies.stream(segments) if shape.is_streamed else None
            for segment in segments:
                site, program = segment.site, segment.program
                for rows, source in segment.imports.items():
                    offset = program.offsets[rows]
                    nbytes = Shape(row_count, output_count).rows_of(rows) * rows.row_bytes
                    self._devices[site].copy_in(bindings[site].scratch, bindings[source].scratch, offset, nbytes)
                device, started_s = self._devices[site], time.monotonic()
                with stream.using(segment.streamed) if stream and segment.streamed else _NOT_STREAMED:
                    kernels_s = device.run(program, bindings[site], batches[site])
                    for run in batches[site].runs:
                        has_advanced |= run.advances and run.recurrent is not None
                    if kernels_s is not None:
                        self.device_s += kernels_s
                    elif segment is not unawaited or segment.streamed:
                        device.wait()
                        self.device_s += time.monotonic() - started_s
                    elif is_left_running:
                        device.leave_running()
                    else:
                        self._queued_at_s = started_s
                if segment.misses:
                    self._count_expert_uses(segment, row_count)
        except MemoryError as error:
            for pool in self._pools:
                while pool.expert_cache.back_off():
                    pass
            if has_advanced:
                raise StateSpoiled(*error.args) from error
            raise

    def read(self, shape: Shape, result: Rows, rows: range) -> NDArray[Any]:
        """Return a copy of some rows of a result of the last program, as [rows, values]."""
        return self.read_later(shape, result, rows)()

    def read_later(self, shape: Shape, result: Rows, rows: range) -> Callable[[], NDArray[Any]]:
        """Begin a `read`, and return a function that finishes it, even in a later step.

        All the reads that have begun share one wait for a card.
        """
        raw = self._raw_later(shape, result, rows.start * result.row_bytes, len(rows) * result.row_bytes)
        dtype: np.dtype[Any] = result.format.value
        return lambda: np.frombuffer(raw(), dtype).reshape(len(rows), -1)

    def logit(self, shape: Shape, output: int, token: int) -> np.float32:
        """Return one token's logit in one output row of the program that has just run, without copying the row."""
        logits, nbytes = self.model.logits, np.float32().nbytes
        raw = self._raw_later(shape, logits, output * logits.row_bytes + token * nbytes, nbytes)
        return np.float32(np.frombuffer(raw(), np.float32)[0])

    def sampled_tokens(self, shape: Shape, count: int) -> list[tuple[int, float]]:
        """Return the first `count` tokens that the last program sampled, each with its log-probability.

        The log-probability is 0 unless the token's SamplingRow asked for it.
        """
        if not count:
            return []
        tokens = self.model.sampled_tokens
        return list(SAMPLED_TOKEN.iter_unpack(self._raw_later(shape, tokens, 0, count * tokens.row_bytes)()))

    def write(self, shape: Shape, rows: Rows, values: NDArray[np.float32], first_row: int = 0) -> None:
        """Write `values` to the scratch `rows` from `first_row` on, as an input of the program that is about to run."""
        offset = self.model.program(shape).offsets[rows] + first_row * rows.row_bytes
        self._scratch(self._partition.site_holding(shape, rows)).write(offset, values.ravel().view(np.uint8))

    def abandon(self) -> None:
        """Tell the devices to stop for good: the current run or weight load, and any later one, may be interrupted.

        Those raise InterruptedError. Unlike the other methods, this may be called from any thread while a step runs.
        """
        for device in self._devices:
            device.abandon()

    def close(self) -> None:
        for pool, device in self._sites:
            pool.release_weights()
            pool.release_fixed()
            device.close()

    def _count_expert_uses(self, segment: Segment, rows: int) -> None:
        """Tell a card's expert cache what these rows chose, which the host has just been sent for its misses."""
        dispatch, layer = segment.program.ops[0], segment.misses
        assert isinstance(dispatch, Dispatch) and layer
        choices = dispatch.choices
        raw = self._scratch(segment.site).read(segment.program.offsets[choices], rows * choices.row_bytes)
        self._pools[layer.card].expert_cache.count_uses(layer, raw.view(choices.format.value)["expert"])

    def _raw_later(self, shape: Shape, result: Rows, offset: int, nbytes: int) -> Callable[[], memoryview]:
        """Begin to read `nbytes` from `offset` within a result, and return a function that finishes that."""
        if not (place := self._places.get((shape, result))):
            place = self._partition.site_holding(shape, result), self.model.program(shape).offsets[result]
            self._places[shape, result] = place
        site, start = place
        copied = self._devices[site].read_later(self._scratch(site), start + offset, nbytes)

        def finish() -> memoryview:
            data = copied()
            if self._queued_at_s is not None:
                self.device_s += time.monotonic() - self._queued_at_s
                self._queued_at_s = None
            return data

        return finish

    def _scratch(self, site: int) -> Buffer:
        scratch = self._pools[site].scratch
        assert scratch is not None
        return scratch.buffer


def _allocate(pool: MemoryPool, device: Device, only: Container[Lease] | None) -> None:
    """Allocate a pool's leases. For as long as the system refuses, shrink the expert cache and try again."""
    while True:
        try:
            return pool.ledger.allocate(device.allocate, only)
        except MemoryError:
            if not pool.expert_cache.back_off():
                raise


def _fill_group(pool: MemoryPool, device: Device, advance: Callable[[int], object], index: int) -> None:
    group = pool.shard.weight_groups[index]
    buffer = _slice_buffer()
    for weight in group.weights:
        device.upload(weight, _slices(group.file, weight, buffer), pool.weights[index].buffer)
    pool.unloaded.remove(index)
    advance(group.tensor_bytes)


@contextmanager
def _device_lost_if_file_changed() -> Iterator[None]:
    """Raise a ModelFileError as DeviceLost, because only a restart can load a model file that has changed."""
    try:
        yield
    except ModelFileError as error:
        raise DeviceLost(str(error)) from error


def _slice_buffer() -> NDArray[np.uint8]:
    """Return a new buffer of SLICE_BYTES, for reading a weight from the file a few rows at a time.

    It is an anonymous mapping, so that it returns to the system when dropped, whereas malloc would keep some for each
    thread. Raises MemoryError if it cannot be mapped.
    """
    try:
        return np.frombuffer(mmap.mmap(-1, SLICE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.uint8)
    except OSError as error:
        raise MemoryError(f"a buffer for reading weights could not be mapped: {error.strerror}") from error


def _slices(file: ModelFile, weight: Weight, buffer: NDArray[np.uint8]) -> Iterable[NDArray[np.uint8]]:
    """Return a weight's bytes as consecutive slices of rows, read lazily, for `Device.upload`. Vectors become f32.

    A matrix's slices share `buffer`, so each is valid only until the next is read.
    """
    if isinstance(weight, Matrix):
        whole, first_column = weight.cut_from or (weight.tensor, 0)
        start, stop = map(whole.type.row_bytes, (first_column, first_column + weight.columns))
        slices = (rows[:, start:stop] for rows in file.row_slices(whole, PANEL_ROWS, buffer))
        return slices if whole.type is weight.type else quantised_to_q8_0(slices, whole.type)
    if not isinstance(weight.source, Tensor):
        return [weight.source.view(np.uint8)]
    if weight.source.type is I32:
        return (
            _checked_indices(raw, file, weight.source, weight.index_limit) for raw in file.row_slices(weight.source)
        )
    return (_widened(raw, weight.source) for raw in file.row_slices(weight.source))


def _checked_indices(raw: NDArray[np.uint8], file: ModelFile, tensor: Tensor, limit: int) -> NDArray[np.uint8]:
    """Return a table's integers as f32. Kernels index with them, so one out of range raises a ModelFileError."""
    if raw.view(np.uint32).max() >= limit:
        raise ModelFileError(file.path, f"tensor {tensor.name} has an index that is not from 0 to {limit - 1}")
    return raw.view(np.int32).astype(np.float32).view(np.uint8)


def _widened(raw: NDArray[np.uint8], tensor: Tensor) -> NDArray[np.uint8]:
    if tensor.type is F16:
        return raw.view(np.float16).astype(np.float32).view(np.uint8)
    if tensor.type is BF16:
        return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.uint8)
    return raw
