"""Conversion of a safetensors checkpoint to a cached GGUF file."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from engine.files import cache
from engine.files.convert import checkpoint
from engine.files.convert.layouts import plain_layout
from engine.files.convert.model import describe_model
from engine.files.convert.safetensors import read_tensors
from engine.files.convert.vocabulary import vocabulary_metadata
from engine.files.convert.weights import plan_weights, target_type
from engine.files.convert.writer import write_gguf
from engine.files.defects import one_line

__all__ = ["checkpoint", "convert_once", "describe_model", "target_type"]


def convert_once(folder: Path, name: str, type_name: str | None) -> Path:
    """The cached conversion of the checkpoint in `folder`, made now if the cache lacks it."""
    block_type = target_type(type_name)
    sources = checkpoint.source_files(folder)
    name = one_line(name)
    target = cache.converted_path(folder, sources, f"{name}-{block_type.name}.gguf")
    if not target.exists():
        model = describe_model(folder)
        tensors = plain_layout(model, read_tensors(folder, checkpoint.weight_files(folder)))
        # The settings cannot tell: a fine-tune keeps those of the MTP block, and loses its weights.
        model = replace(model, has_mtp=model.delta_net is not None and "mtp.fc.weight" in tensors)
        weights = plan_weights(model, tensors, block_type)
        metadata = {"general.name": name, **model.metadata(), **vocabulary_metadata(folder, model.config.vocab_size)}
        write = partial(write_gguf, model.architecture, metadata, weights, block_type)
        cache.store(target, sum(weight.nbytes for weight in weights), write)
    return target
