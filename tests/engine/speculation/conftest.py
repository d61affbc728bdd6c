import pytest

from engine.backends.cpu.device import CpuDevice
from testkit.devices import cuda_device
from testkit.models import drafts
from testkit.models.assistant import write_assistant
from testkit.models.families import write_family
from testkit.models.llama import write_llama
from testkit.models.qwen import write_qwen


@pytest.fixture(scope="session")
def cpu():
    device = CpuDevice(1)
    yield device
    device.close()


@pytest.fixture(scope="session")
def cuda():
    device = cuda_device()
    yield device
    device.close()


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Targets, and each `--draft` for them."""
    folder = tmp_path_factory.mktemp("drafts")
    return {
        "dense": write_llama(folder / "dense.gguf", weight_type="Q8_0"),
        "wide": write_llama(folder / "wide.gguf", weight_type="Q8_0", head_dim=32),
        "hybrid": write_qwen(folder / "hybrid.gguf", "qwen35", weight_type="Q8_0", layers=2, value_heads=2, mtp=True),
        "gemma": write_family(folder / "gemma.gguf", "gemma4", weight_type="Q8_0"),
        "assistant": write_assistant(folder / "assistant.gguf"),
        "ngram": "ngram",
        "mtp": "mtp",
        "small": write_llama(folder / "small.gguf", seed=1, layers=1, width=32, heads=1, kv_heads=1),
        "small hybrid": write_qwen(folder / "small-hybrid.gguf", "qwen35", seed=1, layers=2, value_heads=2),
        "dflash": drafts.write_checkpoint(folder / "dflash", drafts.TINY),
        "dflash2": drafts.write_checkpoint(folder / "dflash2", drafts.TINY | drafts.DFLASH2),
        "reduced": drafts.write_draft_gguf(
            folder / "reduced.gguf", drafts.TINY | drafts.DSPARK | drafts.REDUCED, "dflash"
        ),
        "dspark": drafts.write_draft_gguf(
            folder / "dspark.gguf", drafts.TINY | drafts.DSPARK | {"noise": True}, "dspark"
        ),
    }
