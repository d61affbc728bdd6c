"""Parkade's logits beside transformers' and llama.cpp's. Run with `-s` to see the figures."""

import gguf
import numpy as np
import pytest

from benchmarks.peer import Peer, loaded, q4_k_m
from engine.backends.cpu.device import CpuDevice
from engine.backends.oracle import OracleDevice
from engine.files import ModelFile, locate
from engine.files.blocks import F32
from testkit.models.headers import Tensor, encode_header
from testkit.models.qwen import write_qwen
from testkit.reader import logits_of, mean_divergence
from tests.engine.files.checkpoints import write_checkpoint
from tests.oracles import own_tokens
from tests.oracles.references import TOKENS, llama_cpp_logits, transformers_logits
from tests.oracles.test_conversion import ROPE_AND_SHAPE_VARIANTS

REPOSITORY = "HuggingFaceTB/SmolLM2-{}-Instruct"
TEXT = """<|im_start|>user
Why does a multi-storey car park need a counter at its gate? Show some code.<|im_end|>
<|im_start|>assistant
A car park has a fixed number of bays. If the barrier lets in more cars than there are bays, drivers circle the ramps,
block the ones who are trying to leave, and soon nobody can move at all. The counter turns that jam into a short wait
outside: it goes up by one when a car enters, down by one when a car leaves, and the sign shows FULL at the limit.

```python
class Gate:
    def __init__(self, bays: int) -> None:
        self.free = bays

    def enter(self) -> bool:
        if self.free == 0:
            return False
        self.free -= 1
        return True

    def leave(self) -> None:
        self.free += 1
```

With 420 bays and 397 cars inside, 23 more may enter. In French the sign would read « complet », in German "besetzt".
The same idea keeps theatres, lifts and ferries safe: count first, and only then open the door.<|im_end|>"""


def quantised(size, quant):
    name = f"hf:{REPOSITORY.format(size)}"
    return locate(name) if quant == "Q8_0" else q4_k_m(name)


def exact_logits(file, tokens, scratch_path):
    """llama.cpp's, on the same weights unpacked to f32, where it rounds neither activations nor its cache."""
    settings = {key: file.metadata[key] for key in file.metadata if key.startswith(("llama.", "general.architecture"))}
    tensors = [Tensor(name, tensor.shape, F32) for name, tensor in file.tensors.items()]
    with scratch_path.open("wb") as unpacked:
        unpacked.write(encode_header(settings | {"tokenizer.ggml.model": "none"}, tensors))
        for tensor in file.tensors.values():
            unpacked.writelines(gguf.dequantize(rows, tensor.type.gguf_id) for rows in file.row_slices(tensor))
    try:
        return llama_cpp_logits(scratch_path, tokens)
    finally:
        scratch_path.unlink()  # It takes gigabytes.


def tokens_of(path):
    return own_tokens.encode(path, [TEXT])[0]


@pytest.mark.parametrize("config", ROPE_AND_SHAPE_VARIANTS, ids=str)
def test_random_checkpoints_match_transformers(folder, config):
    write_checkpoint(folder, config=config)
    path, expected = locate(str(folder), "F32"), transformers_logits(folder, f16_cache=True)
    for device in (CpuDevice(), OracleDevice()):
        np.testing.assert_allclose(logits_of(path, device, TOKENS), expected, atol=1e-3)


def test_smollm2_matches_transformers_on_the_same_weights():
    path = locate(f"hf:{REPOSITORY.format('135M')}", "BF16")  # The checkpoint's own type, so nothing is rounded.
    tokens = tokens_of(path)
    actual, expected = logits_of(path, CpuDevice(), tokens), transformers_logits(REPOSITORY.format("135M"), tokens)
    divergence, worst = mean_divergence(actual, expected), np.abs(actual - expected).max()
    print(f"\n{len(tokens)} tokens: mean KL {divergence:.1e}, largest logit difference {worst:.4f}")
    assert divergence < 1e-5
    assert worst < 0.1
    assert (actual.argmax(axis=1) == expected.argmax(axis=1)).all()


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("size", ["135M", "360M", "1.7B"])
@pytest.mark.parametrize("quant", ["Q8_0", "Q4_K_M"])
def test_smollm2_is_as_close_to_llama_cpp_as_llama_cpp_is_to_itself(request, size, quant):
    if (size, quant) == ("1.7B", "Q4_K_M"):
        reason = "on this file llama.cpp is itself far from exact arithmetic, as the next test shows"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True, raises=AssertionError))
    path = quantised(size, quant)
    tokens = tokens_of(path)
    ours = logits_of(path, CpuDevice(), tokens)
    with loaded(path) as model, Peer(model, 2, flash_attention=True) as peer:  # Its default.
        batched, single = peer.logits(tokens, len(tokens)), peer.logits(tokens, 1)
    own_gap = mean_divergence(single, batched)
    gaps = [mean_divergence(ours, theirs) for theirs in (batched, single)]
    print(f"\n{size} {quant}: KL to batched {gaps[0]:.2e}, to single rows {gaps[1]:.2e}; between those {own_gap:.2e}")
    # llama.cpp's two paths share their roundings in the first layers, which no other engine can. Even exact
    # arithmetic comes out at about 1.0 times their gap, and over so few tokens the ratio moves by a tenth or two.
    assert max(gaps) <= 1.3 * own_gap


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("size", "quant"), [("135M", "Q8_0"), ("135M", "Q4_K_M"), ("1.7B", "Q4_K_M")])
def test_smollm2_is_closer_to_exact_arithmetic_than_llama_cpp_is(tmp_path, size, quant):
    path = quantised(size, quant)
    tokens = tokens_of(path)
    exact = exact_logits(ModelFile(path), tokens, tmp_path / "f32.gguf")
    with loaded(path) as model, Peer(model, 2, flash_attention=True) as peer:
        theirs = min(mean_divergence(peer.logits(tokens, chunk), exact) for chunk in (len(tokens), 1))
    ours = mean_divergence(logits_of(path, CpuDevice(), tokens), exact)
    print(f"\n{size} {quant}: KL to exact arithmetic: Parkade {ours:.2e}, llama.cpp {theirs:.2e}")
    assert ours < theirs


@pytest.mark.parametrize("architecture", ["qwen3", "qwen35"])
def test_llama_cpps_context_is_as_deep_when_copied_as_when_prefilled(tmp_path, architecture):
    with loaded(write_qwen(tmp_path / "model.gguf", architecture)) as model:
        sizes = []
        for prefills_all in (False, True):  # It does on a card.
            with Peer(model, 1, flash_attention=True, depth_tokens=1600, on_card=prefills_all) as peer:
                peer.fill()
                peer.decode_speed(2)
                sizes.append(peer.state_bytes)
    assert sizes[0] == sizes[1]
