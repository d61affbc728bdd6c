"""Picks the proposers for a model: the lookup, and the one for its kind of draft."""

from engine.backends.runner import Runner
from engine.models.drafts import AssistantDraft, BlockDraft, MtpDraft, SmallDraft
from engine.speculation.assistant import AssistantProposer
from engine.speculation.block import BlockProposer
from engine.speculation.mtp import MtpProposer
from engine.speculation.ngram import NgramProposer
from engine.speculation.proposal import Proposer
from engine.speculation.small import SmallProposer


def proposers_for(runner: Runner, *, with_lookup: bool) -> list[Proposer]:
    lookup: list[Proposer] = [NgramProposer()] if with_lookup else []
    match draft := runner.model.draft:
        case BlockDraft():
            return [*lookup, BlockProposer(draft, runner)]
        case AssistantDraft():
            return [*lookup, AssistantProposer(draft, runner)]
        case MtpDraft():
            return [*lookup, MtpProposer(draft, runner)]
        case SmallDraft():
            return [*lookup, SmallProposer(draft, runner)]
    return lookup
