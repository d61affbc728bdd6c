"""The flags of `make bench` that belong to the case `drafts`."""

import argparse
import shutil
from collections.abc import Sequence
from functools import partial

from benchmarks.speculation import prompts
from benchmarks.speculation.records import SETTINGS

SMALL_DRAFT = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT_TOKENS = 96
TEMPERATURES = (0.0, 0.7)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the case `drafts`").add_argument
    add("--llama-server", type=_executable, metavar="PATH", help="llama.cpp's server; without it, Parkade runs alone")
    add(
        "--llama-setting",
        action="append",
        metavar="'ARGUMENTS'",
        help="a setting to try in place of its usual eight, as in --llama-setting=--spec-default; may be repeated",
    )
    for flag, choices in (("--kinds", prompts.KINDS), ("--settings", SETTINGS)):
        add(flag, type=partial(_some_of, choices), default=choices, metavar="A,B", help=f"some of {', '.join(choices)}")
    add("--temperatures", type=_temperatures, default=TEMPERATURES, metavar="A,B", help="by default 0,0.7")
    add("--prompts", type=partial(_at_least, 1), metavar="N", help="the first N of each kind; by default all")
    add("--max-tokens", type=partial(_at_least, 2), default=OUTPUT_TOKENS, metavar="N", help="by default %(default)s")
    add("--target", metavar="CASE", help="another model or case, in place of SmolLM2-1.7B")
    add("--draft", default=SMALL_DRAFT, metavar="MODEL", help="by default SmolLM2-135M")


def _executable(text: str) -> str:
    if not (found := shutil.which(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not an executable file")
    return found


def _some_of(choices: Sequence[str], text: str) -> list[str]:
    if unknown := [name for name in text.split(",") if name not in choices]:
        raise argparse.ArgumentTypeError(f"there is no {unknown[0]!r}; choose from {', '.join(choices)}")
    return text.split(",")


def _temperatures(text: str) -> list[float]:
    temperatures = list(dict.fromkeys(map(float, text.split(","))))
    if not all(0 <= each <= 2 for each in temperatures):
        raise argparse.ArgumentTypeError("each must be from 0 to 2")
    return temperatures


def _at_least(least: int, text: str) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least {least}")
    return int(text)
