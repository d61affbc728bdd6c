"""Projects how long a model's steps would take on a card, from the kernels' machine code. It needs no card."""

import argparse
import json
import math
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks.cuda_costs import gates, report
from benchmarks.cuda_costs.cards import CARDS, Card
from benchmarks.cuda_costs.compiler import CostError
from benchmarks.cuda_costs.counting import count_step
from benchmarks.cuda_costs.cycle import cycle_table, dflash_cycles
from benchmarks.cuda_costs.first_token import first_token, first_token_table
from benchmarks.cuda_costs.steps import usual_steps
from benchmarks.cuda_costs.streaming import streamed_prefill, streamed_table
from engine.errors import StartupError
from engine.files import ModelFile, locate
from engine.models.model import Model
from engine.programs.kv_config import CacheType
from testkit.models.stand_ins import QWEN3_0_6B, QWEN36_27B, QWEN36_35B_A3B

FIRST_TOKEN, STREAMED, CYCLE = "first token", "streamed experts", "dflash cycle"


def _positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError("must be above 0")
    return value


def _count(text: str) -> int:
    if (value := int(text)) < 0:
        raise argparse.ArgumentTypeError("must be 0 or more")
    return value


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.cuda_costs", description=__doc__)
    parser.add_argument("model", nargs="?", help="only its header is read (default: Qwen3.6-27B's shapes in Q4_K_M)")
    parser.add_argument("--card", type=str.lower, choices=CARDS, default="3090", help="(default: 3090)")
    parser.add_argument("--gb-per-s", type=_positive, help="in place of the bandwidth on the card's data sheet")
    parser.add_argument("--int8-tops", type=_positive, help="in place of its int8 rate")
    parser.add_argument("--depth", type=_positive, default=100, help="tokens before a decode step (default: 100)")
    parser.add_argument("--cache-type", choices=CacheType.__members__, help="in place of each step's own")
    parser.add_argument("--kv-tail-tokens", type=_count, help="in place of the cache type's default")
    names = [*(step.name for step in usual_steps(0)), FIRST_TOKEN]
    parser.add_argument(
        "--step", action="append", choices=[*names, STREAMED, CYCLE], help="only this step; it may be given again"
    )
    parser.add_argument("--link-gb-per-s", type=_positive, default=20, help="from the host to the card (default: 20)")
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of tables")
    arguments = parser.parse_args(argv)
    arguments.step = arguments.step or names
    return arguments


def _project(arguments: argparse.Namespace, card: Card, folder: Path) -> str:
    stand_in = QWEN36_35B_A3B if STREAMED in arguments.step else QWEN36_27B
    file = ModelFile(locate(arguments.model) if arguments.model else stand_in.write(folder, header_only=True))
    wanted = [step for step in usual_steps(round(arguments.depth)) if step.name in arguments.step]
    wanted = [replace(step, tail_tokens=arguments.kv_tail_tokens) for step in wanted]
    if arguments.cache_type:
        wanted = [replace(step, cache_type=CacheType[arguments.cache_type]) for step in wanted]
    counted = {step: count_step(Model(file, step.kv_config), step, card) for step in wanted}
    steps = [report.step_report(step, launches, card) for step, launches in counted.items()]
    cycles = dflash_cycles(file, folder, card, round(arguments.depth)) if CYCLE in arguments.step else []
    checked, first = gates.gates_of(counted), None
    if FIRST_TOKEN in arguments.step:
        first = first_token(Model(file), ModelFile(QWEN3_0_6B.write(folder, header_only=True)), card)
    streamed = streamed_prefill(Model(file), card, arguments.link_gb_per_s) if STREAMED in arguments.step else None

    if arguments.json:
        fields = {
            "version": report.VERSION,
            "model": file.path.name,
            "card": asdict(card),
            "steps": list(map(asdict, steps)),
            "first_token": first and asdict(first),
            "streamed_experts": streamed and asdict(streamed),
            "dflash_cycles": list(map(asdict, cycles)),
            "gates": [gate._asdict() | {"passes": gate.passes} for gate in checked],
        }
        return json.dumps(fields, indent=2)
    parts = [f"Projections for {file.path.name} on the {card.name}. Nothing here was timed on a card."]
    if steps:
        parts += [report.steps_table(steps), *map(report.kernels_table, steps)]
        parts += [f"The machine code for sm_{card.target}:", gates.describe(checked)]
    if first:
        parts += [first_token_table(first), *map(report.kernels_table, (first.window, first.question, first.chunk))]
    if streamed:
        parts.append(streamed_table(streamed))
    for cycle in cycles:
        parts += [cycle_table(cycle), *map(report.kernels_table, cycle.steps)]
    return "\n\n".join(parts)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parse(argv)
    card = CARDS[arguments.card]
    card = replace(card, dram_gb_per_s=arguments.gb_per_s or card.dram_gb_per_s)
    card = replace(card, int8_tops=arguments.int8_tops or card.int8_tops)
    try:
        with tempfile.TemporaryDirectory() as folder:
            print(_project(arguments, card, Path(folder)))
    except (CostError, StartupError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
