"""A whole model on a device, without the scheduler, for tests that need its logits."""

import numpy as np

from engine.files import ModelFile
from engine.memory.ledger import Ledger
from engine.memory.pool import MemoryPool
from engine.models.model import Model
from engine.programs.batch import Batch, Draw
from engine.programs.operands import PAGE_TOKENS
from engine.programs.program import Shape
from engine.runner import Runner
from engine.units import ceil_div


class Reader:
    def __init__(self, path, device):
        self.model, self.device = Model(ModelFile(path)), device
        self.pool = MemoryPool(Ledger("test", 2**40, device.footprint.granule_bytes), self.model, device.footprint)
        self.runner = Runner(self.model, self.pool, device)
        self.sequences, self.recurrent = {}, {}

    def __enter__(self):
        self.runner.load()
        return self

    def __exit__(self, *error):
        self.pool.pages.release([page for pages, _ in self.sequences.values() for page in pages])
        for lease in self.recurrent.values():
            self.pool.release_recurrent(lease)
        self.pool.release_scratch()
        self.runner.close()

    def step(self, *parts):
        """Each part is (sequence, tokens) or (sequence, tokens, parents). Returns every row's logits."""
        batch = Batch()
        for name, tokens, *parents in parts:
            pages, stored = self.sequences.get(name, ([], 0))
            pages += self.pool.pages.take(ceil_div(stored + len(tokens), PAGE_TOKENS) - len(pages))
            self.recurrent[name] = self.recurrent.get(name) or self.pool.lease_recurrent()
            batch.add_sequence(pages, stored, tokens, *parents, recurrent=self.recurrent[name])
            self.sequences[name] = (pages, stored + len(tokens))
        rows = len(batch.rows)
        batch.draws = [Draw(0, row, 0, 0, 1, 0, 0, 0) for row in range(rows)]
        program = self.model.program(Shape.holding(rows, rows))
        self.pool.lease_scratch(program.shape)
        self.runner.back()
        scratch, logits = self.pool.scratch.buffer, self.model.logits
        self.device.run(program, self.runner.bindings(), batch)
        return scratch.read(program.offsets[logits], rows * logits.row_bytes).view(np.float32).reshape(rows, -1)


def logits_of(path, device, tokens, chunk=None):
    chunk = chunk or len(tokens)
    with Reader(path, device) as reader:
        return np.concatenate([reader.step(("", tokens[at : at + chunk])) for at in range(0, len(tokens), chunk)])


def mean_divergence(logits, reference):
    """The mean over rows of KL(reference || logits), in nats."""
    log_p, log_q = (
        each - np.logaddexp.reduce(each.astype(float), axis=1, keepdims=True) for each in (reference, logits)
    )
    return float((np.exp(log_p) * (log_p - log_q)).sum(axis=1).mean())
