"""A draft of floats is quantised as it loads."""

import gguf
import numpy as np
import pytest

from engine.backends.cpu.quantising import quantised_to_q8_0
from engine.files.blocks import BF16, F16, F32, Q8_0
from engine.files.decoding import dequantise
from engine.models.model import open_model
from engine.programs.operands import Matrix
from engine.settings import EngineSettings
from testkit.drafting import Rig
from testkit.models import drafts
from testkit.models.llama import write_llama


@pytest.mark.parametrize("source_type", [F32, F16, BF16], ids=lambda each: each.name)
def test_blocks_are_as_near_the_weights_as_the_gguf_packages(source_type):
    sizes = np.array([0, 1e-7, 1e-4, 0.02, 1, 1e4], np.float32)[:, None]
    values = sizes * np.random.default_rng(0).standard_normal((len(sizes), 4096), np.float32)
    stored = gguf.quantize(values, gguf.GGMLQuantizationType(source_type.gguf_id)).view(np.uint8)
    exact = dequantise(stored, source_type).astype(np.float32)
    ours = np.concatenate(list(quantised_to_q8_0(np.split(stored, 2), source_type)))
    theirs = gguf.quantize(exact, gguf.GGMLQuantizationType.Q8_0)
    np.testing.assert_array_equal(*(each.reshape(-1, 34)[:, :2] for each in (ours, theirs)))
    # Only a tie may be rounded the other way: to even here, and away from zero there.
    differ = (ours != theirs).reshape(-1, 34)[:, 2:]
    scaled = exact.reshape(-1, 32)[differ.any(axis=1)]
    scaled = (127 * scaled / np.abs(scaled).max(axis=1, keepdims=True))[differ[differ.any(axis=1)]]
    np.testing.assert_allclose(np.abs(scaled) % 1, 0.5, atol=1e-4)


def test_a_draft_of_halves_is_held_as_q8_0_and_proposes_nearly_what_it_would_have(files, cpu, tmp_path):
    halves = {name: values.astype(np.float16) for name, values in drafts.random_draft(drafts.TINY).items()}
    logits, types = [], []
    for name, weights in (("halves", halves), ("floats", {name: each.astype("f4") for name, each in halves.items()})):
        with Rig(files["dense"], cpu, draft=str(drafts.write_checkpoint(tmp_path / name, drafts.TINY, weights))) as rig:
            seen, _ = rig.watch_draft(), rig.submit(range(20, 90), 4)
            rig.finish()
        logits.append(seen[71][0])
        own = (weight for group in rig.model.weight_groups if group.role.is_draft for weight in group.weights)
        types.append({weight.type for weight in own if isinstance(weight, Matrix)})
    assert types[0] == {Q8_0} != types[1]
    assert 0 < (logits[0] - logits[1]).std() < 0.04 * logits[1].std()


@pytest.mark.parametrize("is_all_f32", [True, False])
def test_large_f32_matrices_are_quantised_unless_a_converter_chose_that_type_for_them(tmp_path, is_all_f32):
    config = drafts.TINY | {"intermediate_size": 1024, "head_dim": 128, "hidden_size": 128}
    weights = drafts.random_draft(config)
    weights["fc.weight"] = weights["fc.weight"].astype(np.float32 if is_all_f32 else np.float16)
    target, draft = (
        write_llama(tmp_path / "m.gguf", width=128),
        drafts.write_checkpoint(tmp_path / "d", config, weights),
    )
    model = open_model(EngineSettings(model=str(target), draft=str(draft)))
    own = [weight for group in model.weight_groups if group.role.is_draft for weight in group.weights]
    types = {weight.tensor.shape: weight.type for weight in own if isinstance(weight, Matrix)}
    assert types[1024, 128] is (Q8_0 if is_all_f32 else F32) and types[256, 128] is F32
