"""Models of real shapes and random weights. To check another, add its stand-in to REAL_MODELS."""

import os
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from engine.files.blocks import Q4_K, Q6_K
from tests.gpu_check import REHEARSING
from tests.support.blueprints import Blueprint
from tests.support.stand_ins import LLAMA3_8B, StandIn


class RandomModel(NamedTuple):
    stand_in: StandIn

    @property
    def name(self):
        return self.stand_in.name

    def path(self):
        """The file is written by the first stage that asks for it."""
        folder = Path(os.environ.get("GPU_CHECK_MODELS") or _own_folder().name)
        path = self.stand_in.paths(folder)[0]
        return path if path.exists() else self.stand_in.write(folder)


def llama(name, *, usual=Q4_K, finer=Q6_K, **sizes):
    blueprint = Blueprint(architecture="llama", context=131_072, head_dim=sizes["width"] // sizes["heads"], **sizes)
    return RandomModel(StandIn(name, blueprint, usual, finer))


@cache
def _own_folder():
    """For a stage that is run by itself."""
    return tempfile.TemporaryDirectory(prefix="gpu-check-")


REAL_MODELS = [RandomModel(LLAMA3_8B)]
TINY = llama("tiny", layers=1, width=256, heads=4, kv_heads=1, ffn=256, vocabulary=100)
MODELS = [TINY] if REHEARSING else REAL_MODELS
