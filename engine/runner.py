"""Runs the scheduler's steps on a device. Everything here blocks, so it is called off the event loop."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from engine.backends.device import Bindings, Device
from engine.files import ModelFile, Tensor
from engine.files.blocks import BF16, F16
from engine.memory.ledger import Item
from engine.memory.pool import MemoryPool
from engine.models.model import Model
from engine.programs.batch import Adjustment, Batch, Draw
from engine.programs.operands import PANEL_ROWS, Matrix, Weight
from engine.request import Logprob
from engine.scheduling.job import Job, Pick, Step

REPEAT_WINDOW_TOKENS = 64


class Runner:
    def __init__(self, model: Model, pool: MemoryPool, device: Device) -> None:
        self._model, self._pool, self._device = model, pool, device

    def load(self) -> None:
        """Make the weights resident: all of them or, after a MemoryError, none."""
        self._pool.lease_standing()
        self._pool.lease_weights()
        try:
            self.back()
            for group, lease in zip(self._model.weight_groups, self._pool.weights, strict=True):
                for weight in group.weights:
                    self._device.upload(weight, _slices(self._model.file, weight), lease.buffer)
        except BaseException:
            self._pool.release_weights()
            raise

    def back(self) -> None:
        """Put memory behind the leases granted since the last call. Raises MemoryError if the system has none."""
        self._pool.ledger.back(self._device.allocate)

    def bindings(self) -> Bindings:
        pool, inputs = self._pool, self._pool.standing.get(Item.INPUTS)
        assert pool.scratch is not None
        weights = [lease.buffer for lease in pool.weights]
        return Bindings(pool.scratch.buffer, weights, inputs.buffer if inputs else None)

    def run(self, step: Step) -> list[Pick]:
        program, bindings, sampled = self._model.program(step.shape), self.bindings(), step.sampled
        scratch = bindings.scratch
        self._device.run(program, bindings, _batch(step))
        if not sampled:
            return []

        picks = []
        tokens = scratch.read(program.offsets[self._model.picks], 4 * len(sampled)).view(np.int32).tolist()
        for output, (job, token) in enumerate(zip(sampled, tokens, strict=True)):
            logprob = None
            if job.top_logprobs is not None:
                row_bytes = self._model.logits.row_bytes
                logits = scratch.read(program.offsets[self._model.logits] + output * row_bytes, row_bytes)
                logprob = _logprob(logits.view(np.float32), token, job.top_logprobs)
            picks.append(Pick(token, logprob))
        return picks

    def abandon(self) -> None:
        """The one call that does not block, and that may be made while a step runs."""
        self._device.abandon()

    def close(self) -> None:
        self._pool.release_weights()
        self._pool.release_standing()
        self._device.close()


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


def _batch(step: Step) -> Batch:
    batch = Batch()
    for job, rows in step.rows.items():
        batch.add_sequence(job.pages, job.stored, job.tokens(job.stored, job.stored + rows), recurrent=job.recurrent)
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
