"""Long texts, cut from Python's own manual and library, so that nothing has to be fetched."""

import random
import re
import sysconfig
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

_MODULES = (
    "argparse calendar configparser difflib ftplib imaplib inspect ipaddress mailbox optparse pathlib pickle platform "
    "plistlib smtplib statistics subprocess tarfile threading turtle"
)


@cache
def manual() -> list[str]:
    """In paragraphs, each once."""
    return paragraphs_of("\n\n".join(topics.values()))


@cache
def code() -> list[str]:
    """Cut before definitions."""
    paths = (Path(sysconfig.get_path("stdlib")) / f"{name}.py" for name in _MODULES.split())
    text = "\n".join(path.read_text(encoding="utf-8") for path in paths if path.exists())
    return [part.strip("\n") for part in re.split(r"\n\n(?= *(?:def|class) )", text)]


def paragraphs_of(text: str) -> list[str]:
    return list(dict.fromkeys(part.strip("\n") for part in re.split(r"\n\s*\n", text) if part.strip()))


def stretch(parts: list[str], chars: int, rng: random.Random) -> list[str]:
    """Consecutive parts from a random one on, going round if they run out."""
    taken, index = [], rng.randrange(len(parts))
    while chars > 0:
        taken.append(parts[index % len(parts)])
        chars, index = chars - len(taken[-1]) - 2, index + 1
    return taken
