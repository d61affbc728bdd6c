"""Projects the time of one cycle of speculation with a block draft: drafting, verifying 16 rows, and the followup."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.cuda_costs.cards import Card
from benchmarks.cuda_costs.counting import count_step
from benchmarks.cuda_costs.report import StepReport, markdown, step_report
from benchmarks.cuda_costs.steps import TREE_PARENTS, Step
from engine.files import ModelFile
from engine.models.drafts import BlockDraft, draft_taker
from engine.models.model import Model
from engine.settings import EngineSettings
from testkit.models import drafts

DRAFTS = {"DFlash": drafts.QWEN36_27B, "DFlash 2": drafts.QWEN38_27B_DFLASH2}  # Their targets have the same shapes.
# The tree's likeliest line, which is more than drafts average. The followup's time grows with it.
ACCEPTED_ROWS = tuple(range(8))
TREE_MS = 0.7  # Ranking the candidates and building the tree and its batches. Measured on a CPU, and not projected.


@dataclass
class Cycle:
    """The projected time of a cycle, which is that of its three steps and `tree_ms`.

    Each step's time includes the host's. None of that is assumed to overlap the followup, though some does.
    """

    draft: str
    projected_ms: float
    tree_ms: float
    steps: list[StepReport]


def dflash_cycles(target: ModelFile, folder: Path, card: Card, depth: int) -> list[Cycle]:
    """Project a cycle with each of `DRAFTS`, at a context of `depth` tokens. Their headers are written to `folder`."""
    return [_cycle(name, _with_draft(target, folder / name, config), card, depth) for name, config in DRAFTS.items()]


def _with_draft(target: ModelFile, folder: Path, config: Mapping[str, object]) -> Model:
    settings = EngineSettings(model=str(target.path), draft=str(drafts.write_sparse_checkpoint(folder, config)))
    return Model(target, take_draft=draft_taker(settings))


def _cycle(name: str, model: Model, card: Card, depth: int) -> Cycle:
    draft = model.draft
    assert isinstance(draft, BlockDraft)
    rows = draft.block_tokens
    drafting = Step("draft", rows_each=rows, depth=depth, outputs=rows - draft.first_draft_row, is_draft=True)
    assert not model.op_list(drafting.shape).followup, "this draft takes more than one pass"
    verifying = Step("verify", rows_each=len(TREE_PARENTS), depth=depth, parents=TREE_PARENTS)
    steps = (drafting, verifying, replace(verifying, name="followup", accepted=ACCEPTED_ROWS))
    reports = [step_report(step, count_step(model, step, card), card) for step in steps]
    return Cycle(name, round(TREE_MS + sum(each.projected_ms for each in reports), 3), TREE_MS, reports)


def cycle_table(cycle: Cycle) -> str:
    parts = {
        **{f"{step.name} (projected)": step.projected_ms - step.host_ms for step in cycle.steps},
        "the host (given)": cycle.tree_ms + sum(step.host_ms for step in cycle.steps),
        "all": cycle.projected_ms,
    }
    return markdown([f"a cycle with {cycle.draft}", "ms"], [[name, f"{ms:.2f}"] for name, ms in parts.items()])
