"""Formats the results of the speculation benchmark as Markdown."""

import statistics

from benchmarks.markdown import SPEED_HEADER, against, summary, table
from benchmarks.measures import LLAMA_CPP, PARKADE
from benchmarks.speculation.records import DRAFT, LOOKUP, MIX, PLAIN, SETTINGS, Speculation, Total

LOOKUP_OVER_PLAIN, MIX_OVER_PEER, MIX_OVER_PLAIN_EDITING = 0.98, 1.3, 3.5
MIX_OVER_SINGLE, MIX_OVER_SINGLE_AGENT = 0.95, 1.0
SAMPLED_OVER_GREEDY = 0.8


def speculation_parts(result: Speculation) -> list[str]:
    """Return the tables and notes of a result, which may be unfinished."""
    if result.outcomes:
        return [_outcome_table(result)]
    if not result.answers:
        return result.notes
    kinds = list(dict.fromkeys(each.kind for each in result.answers))
    cells = [(kind, each) for each in sorted({each.temperature for each in result.answers}) for kind in kinds]
    speeds = [["tok/s (accepted a step)", "temperature", "prompts", *SETTINGS, LLAMA_CPP, "its best setting"]]
    speeds += [_speed_row(result, *cell) for cell in cells]
    ratios = [
        ["ratio (target)", "temperature", "lookup / plain", "mix / plain", "mix / better single", "mix / llama.cpp"]
    ]
    ratios += [_ratio_row(result, *cell) for cell in cells]
    notes = [*result.notes, *(result.changed_answers() or ["Parkade's settings all gave the same answers."])]
    return [table(speeds), table(ratios), _sampling_table(result, cells), "\n".join(notes)]


def _best_peer(result: Speculation, kind: str, temperature: float) -> tuple[str, Total | None]:
    """Return llama.cpp's best setting and its sums, unless none answered as many prompts as Parkade."""
    theirs, ours = (result.totals(engine, kind, temperature) for engine in (LLAMA_CPP, PARKADE))
    for name in result.peer_ranking(kind, temperature)[:1]:
        if all(each.answers == theirs[name].answers for each in ours.values()):
            return name, theirs[name]
    return "", None


def _speed_row(result: Speculation, kind: str, temperature: float) -> list[str]:
    ours, (setting, peer) = result.totals(PARKADE, kind, temperature), _best_peer(result, kind, temperature)
    totals = [*map(ours.get, SETTINGS), peer]
    prompts = max((each.answers for each in totals if each), default=0)
    figures = [f"{each.tokens_per_s:.1f} ({each.accepted_per_step:.2f})" if each else "" for each in totals]
    return [kind, f"{temperature:g}", str(prompts), *figures, setting]


def _ratio_row(result: Speculation, kind: str, temperature: float) -> list[str]:
    ours, (_, peer) = result.totals(PARKADE, kind, temperature), _best_peer(result, kind, temperature)
    plain, lookup, draft, mix = (ours[name].tokens_per_s if name in ours else 0 for name in (PLAIN, LOOKUP, DRAFT, MIX))
    better_single = max(lookup, draft) if lookup and draft else 0
    return [
        kind,
        f"{temperature:g}",
        _ratio(lookup, plain, LOOKUP_OVER_PLAIN),
        _ratio(mix, plain, MIX_OVER_PLAIN_EDITING if kind == "editing" else None),
        _ratio(mix, better_single, MIX_OVER_SINGLE_AGENT if kind == "agent" else MIX_OVER_SINGLE),
        _ratio(mix, peer.tokens_per_s if peer else 0, MIX_OVER_PEER),
    ]


def _sampling_table(result: Speculation, cells: list[tuple[str, float]]) -> str:
    """Return a table of how many drafted tokens the mix has accepted when sampling, over how many when greedy."""
    rows = []
    for kind, temperature in cells:
        sampled, greedy = (result.totals(PARKADE, kind, each).get(MIX) for each in (temperature, 0))
        if temperature and sampled and greedy:
            per_token = _ratio(sampled.accepted_share, greedy.accepted_share, SAMPLED_OVER_GREEDY)
            per_step = _ratio(sampled.accepted_per_step, greedy.accepted_per_step, SAMPLED_OVER_GREEDY)
            rows.append([kind, f"{temperature:g}", per_token, per_step])
    header = ["accepted by the mix, over greedy", "temperature", "for each token of output", "for each step"]
    return table([header, *rows]) if rows else ""


def _ratio(figure: float, baseline: float, target: float | None) -> str:
    if not figure or not baseline:
        return ""
    return against(figure / baseline, target) if target else f"{figure / baseline:.2f}×"


def _outcome_table(result: Speculation) -> str:
    rows = [["draft", "task", SPEED_HEADER, "plain", "ratio", "tokens a step"]]
    for each in result.outcomes:
        ratio = statistics.median(each.drafted) / statistics.median(each.plain)
        speeds, length = map(summary, (each.drafted, each.plain)), statistics.median(each.tokens_per_step)
        rows.append([each.draft.rpartition("/")[2], each.task, *speeds, f"{ratio:.2f}×", f"{length:.2f}"])
    return table(rows)
