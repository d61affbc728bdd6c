"""Models of real shapes and random weights. To check another, add its stand-in to REAL_MODELS."""

import os
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from engine.files.blocks import Q4_K, Q6_K
from engine.units import GIB
from tests.gpu_check import REHEARSING
from tests.support.blueprints import Blueprint
from tests.support.devices import cuda_device
from tests.support.stand_ins import LLAMA3_8B, QWEN36_27B, StandIn

WORKING_BYTES = 5 * GIB  # What the stages need beside the weights: KV, 17 recurrent states, scratch and copies.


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


def models_that_fit():
    if REHEARSING:
        return [TINY]
    free_bytes, models = cuda_device().capacity().free_bytes, []
    for model in REAL_MODELS:
        needed_bytes = sum(tensor.nbytes for tensor in model.stand_in.tensors()) + WORKING_BYTES
        if models and needed_bytes > free_bytes:  # The first is always tried, so that no stage passes on nothing.
            print(
                f"{model.name} is skipped: it needs {needed_bytes / GIB:.1f} GiB, and {free_bytes / GIB:.1f} are free"
            )
        else:
            models.append(model)
    return models


@cache
def _own_folder():
    """For a stage that is run by itself."""
    return tempfile.TemporaryDirectory(prefix="gpu-check-")


REAL_MODELS = [RandomModel(LLAMA3_8B), RandomModel(QWEN36_27B)]
TINY = llama("tiny", layers=1, width=256, heads=4, kv_heads=1, ffn=256, vocabulary=100)
