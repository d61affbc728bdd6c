"""From MODEL, as the user typed it, to the path of a GGUF file."""

from pathlib import Path


def locate(name: str, convert_to: str | None = None) -> Path:
    return Path(name).expanduser()
