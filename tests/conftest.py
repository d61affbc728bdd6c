import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from engine.files import locate
from testkit.devices import cuda_device
from testkit.models.llama import write_llama

TESTS = Path(__file__).parent
# Every test in one of these folders gets the marker. pyproject.toml says what each marker means.
FOLDER_MARKERS = {
    "emulated": "emulated",
    "end_to_end": "slow",
    "end_to_end/clients": "clients",
    "end_to_end/packaging": "packaging",
    "end_to_end/replicas": "replicas",
    "oracles": "oracles",
    "page": "page",
    "sanitized": "sanitized",
}
DOWNLOADING_FIXTURES = {"smollm_135m", "smollm_360m"}
NOT_QUICK = {"arm", "download", "emulator", "slow", "soak", "tool_turns", *FOLDER_MARKERS.values()}

os.environ.setdefault("PARKADE_DEVICE", "cpu")  # For the servers that tests start, whatever the machine has.
# A shell starts background jobs with SIGINT ignored. Children inherit that, unless there is a handler.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Pin each xdist worker to its own cores, since kernel threads that wait for each other are slow on shared ones."""
    if hasattr(config, "workerinput") and hasattr(os, "sched_setaffinity"):
        number, count = int(config.workerinput["workerid"].removeprefix("gw")), config.workerinput["workercount"]
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[number % count :: count] or cores)


def pytest_itemcollected(item):
    """Mark a test by its folder, by its fixtures, and by whether one of its parameters chooses the CUDA backend."""
    for folder, marker in FOLDER_MARKERS.items():
        if item.path.is_relative_to(TESTS / folder):
            item.add_marker(marker)
    if DOWNLOADING_FIXTURES.intersection(item.fixturenames):
        item.add_marker("download")
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if any(value is cuda_device or (isinstance(value, str) and value == "cuda") for value in parameters):
        item.add_marker("emulator")
    if NOT_QUICK.isdisjoint(marker.name for marker in item.iter_markers()):
        item.add_marker("quick")


@pytest.fixture(scope="session")
def shared():
    """The folder of outside test vectors that may lie beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the outside test vectors in ../shared")
    return folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("models") / "tiny.gguf")


@pytest.fixture(scope="session")
def smollm_135m():
    return locate("hf:HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def smollm_360m():
    return locate("hf:HuggingFaceTB/SmolLM2-360M-Instruct")
