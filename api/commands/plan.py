"""`parkade plan`: prints the memory that one request would need, without loading the model."""

import os
import sys
from collections.abc import Sequence

import msgspec

from api.commands.table import print_items
from api.config import values
from api.config.arguments import Flag, help_text, read_values
from api.config.sources import configure, scan_server_arguments
from api.errors import UsageError
from api.logs import configure_logs
from engine import Plan, SharedPlan, StartupError, format_bytes, plan, plan_several
from engine.files.sources import stay_offline

PLAN_FLAGS = (
    Flag("--prompt-tokens", "N", values.count(), "The length of the prompt", "all that the context allows"),
    Flag("--max-tokens", "N", values.count(), "The number of output tokens that must fit", "256"),
    Flag("--json", "", values.switch, "Print JSON in place of the table"),
)


def usage() -> str:
    summary = (
        "Say how much memory one request needs, from the model's headers alone. Takes all of serve's flags too. "
        "Exits 0 if the request fits, 1 if not, and 2 on bad input."
    )
    return help_text("plan MODEL [flags]", summary, PLAN_FLAGS)


def run(arguments: Sequence[str]) -> int:
    command_line = scan_server_arguments(arguments, PLAN_FLAGS)
    options = read_values(command_line, PLAN_FLAGS)
    configuration = configure(command_line, os.environ)
    configure_logs(configuration.settings.log_format, level=configuration.settings.log_level)
    if configuration.settings.offline:
        stay_offline()
    try:
        sizes = options.get("prompt_tokens"), options.get("max_tokens")
        models = [configuration.settings, *configuration.others]
        result = plan_several(models, *sizes) if configuration.others else plan(configuration.settings, *sizes)
    except StartupError as error:
        raise UsageError(str(error)) from None
    for notice in (*configuration.notices, *result.notices):
        print("parkade:", notice, file=sys.stderr)
    if options.get("json"):
        print(msgspec.json.format(msgspec.json.encode(result)).decode())
    elif isinstance(result, SharedPlan):
        _show_several(result)
    else:
        _show(result)
    return 0 if result.fits else 1


def _peaks(result: Plan) -> str:
    """Return the main device's peak and budget in words or, with several cards, each card's."""
    cards = [device for device in result.budgets if device != "cpu"]
    if len(cards) < 2:
        return f"{format_bytes(result.peak_bytes)} of {format_bytes(result.budget_bytes)}"
    peaks = {card: max(sum(each.items.values()) for each in result.phases if each.device == card) for card in cards}
    return " and ".join(
        f"{format_bytes(peaks[card])} of {format_bytes(result.budgets[card])} on {card}" for card in cards
    )


def _show_several(result: SharedPlan) -> None:
    for name, each in result.models.items():
        print(f"{name}:")
        _show(each)
        print()
    parked = [name for name in result.models if name not in result.resident]
    print(f"Resident at start: {', '.join(result.resident) or 'none'}.")
    if parked:
        print(f"Parked until a request asks for them: {', '.join(parked)}.")


def _show(result: Plan) -> None:
    print_items({f"{phase.state} on {phase.device}": phase.items for phase in result.phases})
    print(f"Placement: {result.placement}.")
    if result.draft != "none":
        print(f"Draft: {result.draft}.")
    if result.fits and not result.max_tokens_granted:  # The model embeds or reranks.
        print(
            f"Fits: an input of {result.prompt_tokens:,} tokens peaks at {_peaks(result)}.\n"
            f"The longest input that fits is {result.max_prompt_tokens:,} tokens."
        )
    elif result.fits:
        kept = f" compressed to {result.kept_tokens:,}," if result.kept_tokens else ""
        print(
            f"Fits: a prompt of {result.prompt_tokens:,} tokens,{kept} read {result.chunk_tokens:,} at a time, and "
            f"{result.max_tokens_granted:,} of output peak at {_peaks(result)}.\n"
            f"The longest prompt that fits is {result.max_prompt_tokens:,} tokens.\n"
            f"Each step has room to verify {result.draft_width} drafted tokens."
        )
    else:
        print(f"Does not fit: {result.refusal}")
    for advice in filter(None, (result.context_advice if result.fits else None, result.draft_advice)):
        print(f"Note: {advice}.")
