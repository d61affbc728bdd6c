"""Runs the scheduler's steps on the devices. Everything here blocks, so it is called off the event loop."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from engine.backends.device import Bindings, Device
from engine.files import ModelFile, Tensor
from engine.files.blocks import BF16, F16
from engine.memory.ledger import Item
from engine.memory.pool import MemoryPool
from engine.models.division import MAIN, Division
from engine.programs.batch import Adjustment, Batch, Draw
from engine.programs.operands import PANEL_ROWS, Matrix, Rows, Weight
from engine.programs.program import Shape
from engine.request import Logprob
from engine.scheduling.job import Job, Pick, Step

REPEAT_WINDOW_TOKENS = 64


class Runner:
    def __init__(self, division: Division, pools: Sequence[MemoryPool], devices: Sequence[Device]) -> None:
        self._model, self._division, self._pools, self._devices = division.model, division, pools, devices
        self._sites = list(zip(pools, devices, strict=True))

    def load(self, advance: Callable[[int], object] = lambda nbytes: None) -> None:
        """Make the weights resident: all of them or, after a MemoryError, none. `advance` is told of each group."""
        try:
            for pool in self._pools:
                pool.lease_standing()
                pool.lease_weights()
            self.back()
            for pool, device in self._sites:
                for index, group in pool.portion.weight_groups.items():
                    for weight in group.weights:
                        device.upload(weight, _slices(self._model.file, weight), pool.weights[index].buffer)
                    advance(group.tensor_bytes)
        except BaseException:
            for pool in self._pools:
                pool.release_weights()
            raise

    def back(self) -> None:
        """Put memory behind the leases granted since the last call. Raises MemoryError if the system has none."""
        for pool, device in self._sites:
            pool.ledger.back(device.allocate)

    def bindings(self, site: int = MAIN) -> Bindings:
        pool = self._pools[site]
        assert pool.scratch is not None
        weights = {index: lease.buffer for index, lease in pool.weights.items()}
        inputs = pool.standing.get(Item.INPUTS)
        return Bindings(pool.scratch.buffer, weights, inputs.buffer if inputs else None)

    def run(self, step: Step) -> list[Pick]:
        shape, sampled = step.shape, step.sampled
        self.run_segments(shape, [_batch(step, site) for site in range(len(self._sites))])
        if not sampled:
            return []

        picks = []
        tokens = self.read(shape, self._model.picks, range(len(sampled))).view(np.int32).tolist()
        for output, (job, token) in enumerate(zip(sampled, tokens, strict=True)):
            logprob = None
            if job.top_logprobs is not None:
                logits = self.read(shape, self._model.logits, range(output, output + 1))
                logprob = _logprob(logits.view(np.float32), token, job.top_logprobs)
            picks.append(Pick(token, logprob))
        return picks

    def run_segments(self, shape: Shape, batches: Sequence[Batch]) -> None:
        """`batches` are one for each site, and differ only in the state that they point to."""
        bindings = [self.bindings(site) for site in range(len(batches))]
        live = Shape(len(batches[MAIN].rows), len(batches[MAIN].draws))
        can_be_repeated = True
        try:
            for site, program, imports in self._division.segments(shape):
                for rows in imports:
                    offset, nbytes = program.offsets[rows], live.rows_of(rows) * rows.row_bytes
                    bindings[site].scratch.write(offset, bindings[1 - site].scratch.read(offset, nbytes))
                self._devices[site].run(program, bindings[site], batches[site])
                can_be_repeated &= not self._pools[site].recurrent_bytes
        except MemoryError as error:
            if can_be_repeated:
                raise
            raise RuntimeError("memory ran out in a step that had already advanced recurrent state") from error

    def read(self, shape: Shape, result: Rows, rows: range) -> NDArray[np.uint8]:
        """Some rows of the logits or the picks of the step that has just run."""
        scratch = self._pools[MAIN].scratch
        assert scratch is not None
        offset = self._model.program(shape).offsets[result] + rows.start * result.row_bytes
        return scratch.buffer.read(offset, len(rows) * result.row_bytes)

    def abandon(self) -> None:
        """The one call that does not block, and that may be made while a step runs."""
        for device in self._devices:
            device.abandon()

    def close(self) -> None:
        for pool, device in self._sites:
            pool.release_weights()
            pool.release_standing()
            device.close()


def _slices(file: ModelFile, weight: Weight) -> Iterable[NDArray[np.uint8]]:
    if isinstance(weight, Matrix):
        return file.row_slices(weight.tensor, PANEL_ROWS)
    if not isinstance(weight.source, Tensor):
        return [weight.source.view(np.uint8)]
    return (_widened(raw, weight.source) for raw in file.row_slices(weight.source))


def _widened(raw: NDArray[np.uint8], tensor: Tensor) -> NDArray[np.uint8]:
    if tensor.type is F16:
        return raw.view(np.float16).astype(np.float32).view(np.uint8)
    if tensor.type is BF16:
        return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.uint8)
    return raw


def _batch(step: Step, site: int) -> Batch:
    batch = Batch()
    for job, rows in step.rows.items():
        held, tokens = job.holdings[site], job.tokens(job.stored, job.stored + rows)
        batch.add_sequence(held.pages, job.stored, tokens, recurrent=held.recurrent)
        if rows == job.unread:
            first, how = len(batch.adjustments), job.sampling
            batch.adjustments += _adjustments(job)
            filters = (how.temperature, min(how.top_k, 2**31 - 1), how.top_p, how.min_p)
            batch.draws.append(Draw(job.seed, len(batch.rows) - 1, *filters, first, len(batch.adjustments) - first))
    return batch


def _adjustments(job: Job) -> Iterator[Adjustment]:
    how = job.sampling
    recent = set(job.tokens(job.length - REPEAT_WINDOW_TOKENS, job.length) if how.repeat_penalty != 1 else ())
    counts = job.output_counts if how.presence_penalty or how.frequency_penalty else {}
    for token in {*recent, *counts, *how.logit_bias}:
        shift = how.logit_bias.get(token, 0.0)
        if token in counts:
            shift -= how.presence_penalty + how.frequency_penalty * counts[token]
        yield Adjustment(token, how.repeat_penalty if token in recent else 1.0, shift)


def _logprob(logits: NDArray[np.float32], token: int, top: int) -> Logprob:
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    top = min(top, len(logprobs))
    likeliest = np.argpartition(-logprobs, top - 1)[:top].tolist() if top else []
    ranked = sorted(likeliest, key=lambda other: (-logprobs[other], other))
    return Logprob(token, float(logprobs[token]), [Logprob(other, float(logprobs[other])) for other in ranked])
