"""The base of the proposers that run a draft model."""

from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from engine.backends.batch import Batch, SamplingRow
from engine.backends.runner import Feed, Runner
from engine.models.drafts import Draft
from engine.programs.operands import Rows
from engine.programs.program import Purpose, Shape
from engine.protocol.constraint import Mask
from engine.scheduling.job import Job, Step
from engine.speculation.likely_tokens import CONTEXT_TOKENS, LikelyTokens
from engine.speculation.proposal import Candidate, Proposer

Kind = TypeVar("Kind", bound=Draft)


class ModelProposer(Proposer, Generic[Kind]):
    def __init__(self, draft: Kind, runner: Runner) -> None:
        self._draft, self._runner = draft, runner
        self._likely = LikelyTokens(draft.masked_tokens, runner.model.file) if draft.masked_tokens else None

    def _run(
        self,
        step: Step,
        feeds: Sequence[Feed],
        output_rows: Iterable[int],
        inputs: Iterable[tuple[Rows, NDArray[np.float32]]] = (),
    ) -> Shape:
        """Run one pass of the draft model, with logits for `output_rows`, and return the shape that it ran with.

        `feeds` has each sequence's tokens. `inputs` has values to write into pieces of scratch before the pass.
        """
        batches = self._batches(step, feeds, output_rows_only(output_rows))
        shape = self._runner.shape_for(batches, Purpose.DRAFT, step.draft_shapes)
        for rows, values in inputs:
            self._runner.write(shape, rows, values)
        self._runner.run(shape, batches)
        return shape

    def _batches(self, step: Step, feeds: Sequence[Feed], outputs: Sequence[SamplingRow]) -> list[Batch]:
        """Build a pass's batches. If the draft's head is masked, each output row gets the likely tokens of its job."""
        masks = []
        if self._likely and outputs:
            jobs = (next(job for job in step.rows if job.sequence.holdings is feed.holdings) for feed in feeds)
            masks = [_likely_tokens(self._likely, job) for job in jobs]
            feed_of_row = [index for index, feed in enumerate(feeds) for _ in feed.tokens]
            outputs = [each._replace(mask=feed_of_row[each.row]) for each in outputs]
        return self._runner.batches(feeds, outputs, masks=masks, for_draft=True)

    def _candidates(self, shape: Shape, outputs: int) -> list[list[Candidate]]:
        """Return the draft model's top tokens, best first, for the first `outputs` output rows of its last pass.

        A row whose logits are NaN has none.
        """
        ranked = self._runner.read(shape, self._draft.candidates, range(outputs)).tolist()
        return [[Candidate(token, score) for token, score in row if score > 0] for row in ranked]


def _likely_tokens(likely: LikelyTokens, job: Job) -> Mask:
    """Return the mask for the job's next draft, which is computed once for all of that draft's passes."""
    notes = job.sequence.proposer_notes
    if notes.get("masked_at_length") != job.length:
        notes["masked_at_length"] = job.length
        notes["likely_tokens"] = likely.after(job.tokens(job.length - CONTEXT_TOKENS, job.length))
    mask: Mask = notes["likely_tokens"]
    return mask


def output_rows_only(rows: Iterable[int]) -> list[SamplingRow]:
    """Return sampling rows that only mark which rows need logits. Nothing is sampled from them."""
    return [SamplingRow(0, row, 0, 0, 1, 0, 0, 0) for row in rows]
