"""Gemma 4's assistant. tests/oracles/test_assistant.py holds the CPU's and the oracle's logits to transformers'."""

import numpy as np
import pytest

from engine import EngineSettings, StartupError
from engine.backends.cpu.device import CpuDevice
from engine.backends.oracle import OracleDevice
from engine.models.model import open_model
from engine.programs.program import Shape
from testkit.drafting import Rig
from testkit.models.assistant import write_assistant
from testkit.models.families import write_family
from testkit.splits import Split


def draft_logits(target, draft, *devices, **options):
    with Rig(target, *devices, draft=str(draft), budget=2, **options) as rig:
        seen, _ = rig.watch_draft(), rig.submit(range(20, 105), 4)  # The window's first page ends among these.
        rig.finish()
    return np.vstack([each for length in sorted(seen) for each in seen[length]])


@pytest.mark.parametrize(("backend", "tolerance"), [("cpu", 1e-3), ("cuda", 2e-2)])
def test_a_backend_gives_the_oracles_logits(request, files, tmp_path, backend, tolerance):
    pair = write_family(tmp_path / "m.gguf", "gemma4"), files["assistant"]
    actual, expected = (draft_logits(*pair, device) for device in (request.getfixturevalue(backend), OracleDevice()))
    assert expected.std() > 0.5
    np.testing.assert_allclose(actual, expected, atol=tolerance)


def test_it_may_be_on_another_device_than_the_caches_that_it_reads(files, cpu):
    pair, divided = (files["gemma"], files["assistant"]), Split(layers=2, draft_site=2)
    apart = draft_logits(*pair, cpu, CpuDevice(1), CpuDevice(1), placement=divided)
    np.testing.assert_array_equal(apart, draft_logits(*pair, cpu))


def test_it_adds_nothing_to_the_cache_or_to_prefill(files, tmp_path):
    target = str(write_family(tmp_path / "m.gguf", "gemma4-e"))
    plain, drafted = (
        open_model(EngineSettings(model=target, draft=str(each))) for each in ("ngram", files["assistant"])
    )
    assert drafted.page_bytes == plain.page_bytes
    assert len(drafted.program(Shape(64, 0)).ops) == len(plain.program(Shape(64, 0)).ops)


@pytest.mark.parametrize(
    ("target", "dimensions", "words"),
    [
        ("dense", {}, "the architecture of the target is gemma4 in the draft, and llama in the target"),
        ("gemma", {"target_width": 96}, "the width of the target is 96 in the draft, and 64"),
        ("gemma", {"full_head_dim": 128}, "the head size of layer 2 is 128 in the draft, and 64"),
        ("gemma", {"vocabulary": 200}, "the size of the vocabulary is 200"),
    ],
)
def test_one_for_another_target_is_refused(files, tmp_path, target, dimensions, words):
    draft = write_assistant(tmp_path / "other.gguf", **dimensions)
    with pytest.raises(StartupError, match=words):
        open_model(EngineSettings(model=str(files[target]), draft=str(draft)))
