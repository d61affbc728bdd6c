"""Shows what a draft computes, for comparison with other implementations."""

from unittest.mock import patch

import numpy as np

from engine.backends.oracle import OracleDevice, attention
from engine.backends.oracle import device as oracle
from engine.programs import ops
from engine.speculation.block import BlockProposer
from testkit.drafting import Rig


class UnroundedOracle(OracleDevice):
    """It keeps one sequence's keys and values in f32, as the authors' code does, and not in f16 pages."""

    def __init__(self):
        self.held = {}

    def run(self, program, bindings, batch):
        step = oracle.OracleStep(program, bindings, batch)
        for op in program.ops:
            with patch.object(attention, "decoded", self._held):
                step.run(op)
            if isinstance(op, ops.StoreKV):
                for row, *pair in zip(batch.rows, step.values(op.keys), step.values(op.values), strict=True):
                    self.held[op.out.kind, op.out.offset, row.slot] = np.reshape(pair, (2, op.out.heads, -1))

    def _held(self, step, kv, last):
        pairs = [self.held[kv.kind, kv.offset, slot] for slot in range(last.slot + 1)]
        return attention.Cached(kv, *np.stack(pairs, axis=2))


def first_proposal(target, device, draft, prompt):
    """Return the first token of the answer to `prompt`, the block draft's proposal after it, and the draft's logits."""
    proposed, propose = [], BlockProposer.propose

    def propose_and_note(proposer, proposals, step):
        propose(proposer, proposals, step)
        proposed.extend(proposals)

    with patch.object(BlockProposer, "propose", propose_and_note), Rig(target, device, draft=str(draft)) as rig:
        seen, job = rig.watch_draft(), rig.submit(prompt, 20)
        while not proposed:
            assert rig.turn()
    return job.output[0], proposed[0], np.vstack(seen[len(prompt) + 1])
