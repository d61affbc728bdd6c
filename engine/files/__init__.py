"""Model files: finding them, converting checkpoints, and reading GGUF."""

from engine.files.header import Tensor
from engine.files.model_file import ModelFile
from engine.files.sources import locate

__all__ = ["ModelFile", "Tensor", "locate"]
