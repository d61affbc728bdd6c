import pytest

from engine.files import ModelFile
from engine.models.model import Model
from tests.support.models import write_llama


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Light in weights but heavy in state: pages of 512 KiB, four to a slab, and megabytes of scratch."""
    path = tmp_path_factory.mktemp("models") / "wide.gguf"
    return Model(ModelFile(write_llama(path, width=32, heads=8, kv_heads=8, head_dim=128, weight_type="Q8_0")))
