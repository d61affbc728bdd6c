"""From MODEL, as the user typed it, to the path of a GGUF file."""

import os
import re
from pathlib import Path

from engine.files import cache
from engine.files.defects import Defect, blamed_on
from engine.files.split import part_names

HUB_NAME = re.compile(r"hf:(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>[\w.-]+))?", re.ASCII)


def locate(name: str, convert_to: str | None = None, *, keeps_block_drafts: bool = False) -> Path:
    """Find the GGUF file for a path, a safetensors folder or `hf:owner/repo[:QUANT]`.

    The first call for a model may download and convert it. The code for that is imported only then, because a
    server would carry it for the rest of its life. With `keeps_block_drafts`, such a checkpoint's folder is returned.
    """
    with blamed_on(name or "MODEL"):
        return (_on_hub if name.startswith("hf:") else _on_disk)(name, convert_to, keeps_block_drafts)


def _on_disk(name: str, convert_to: str | None, keeps_block_drafts: bool) -> Path:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - Path.expanduser raises on an unknown user.
    if not name or not path.exists():
        hint = f"; for a Hugging Face repository, write hf:{name}" if _could_be_repo(name) else ""
        raise Defect(f"no such file or folder{hint}")
    if path.is_dir():
        from engine.files.convert import convert_once
        from engine.files.drafts.checkpoints import is_block_draft

        if keeps_block_drafts and is_block_draft(path):
            return path
        return convert_once(path, path.resolve().name, convert_to)
    if convert_to:
        raise Defect("only a safetensors folder can be converted; requantise a GGUF file with llama-quantize")
    return path


def _could_be_repo(name: str) -> bool:
    return bool(HUB_NAME.fullmatch(f"hf:{name}")) and not name.endswith(".gguf")


def _on_hub(name: str, convert_to: str | None, keeps_block_drafts: bool) -> Path:
    if not (parts := HUB_NAME.fullmatch(name)):
        raise Defect("not a repository name; write hf:owner/repo or hf:owner/repo:QUANT")
    repo, quant = parts["repo"], parts["quant"]
    if quant and convert_to and quant.upper() != convert_to.upper():
        raise Defect(f"the name asks for {quant}, but the conversion type is {convert_to}; give only one")

    request = f"{name} as {convert_to.upper()}" if convert_to else name
    if (path := cache.recall(request)) and all(path.with_name(part).exists() for part in part_names(path.name)):
        return path

    from engine.files.hub import fetch_block_draft, fetch_model, open_repository

    repository = open_repository(repo)
    if keeps_block_drafts and not quant and fetch_block_draft(repository):
        return repository.folder
    path = fetch_model(repository, quant, convert_to)
    if not repository.unreachable:  # A choice among the files at hand may not be the one that the full list gives.
        cache.remember(request, path)
    return path
