"""Fetches a model's files ahead of serving, with the same choice of file and the same checks as loading makes."""

from pathlib import Path

from engine.files import ModelFile, locate
from engine.files.drafts import open_draft
from engine.models.drafts import check_draft
from engine.models.support import check_servable
from engine.models.vision import open_encoder
from engine.programs.kv_config import EXACT
from engine.settings import EngineSettings


def fetch(name: str, convert_to: str | None = None, *, as_draft: bool = False) -> Path:
    """Download and convert a draft, or a model with any image encoder, if that is still needed, and return its path.

    Raises a ModelFileError if it is missing or damaged. One that cannot be served is refused before its download.
    """
    if as_draft:
        return open_draft(name, check_draft).path
    file = ModelFile(locate(name, convert_to, check=check_servable))
    open_encoder(file, EngineSettings(model=name, convert_to=convert_to), EXACT)
    return file.path
