"""Gemma 4's assistant, from checkpoints that transformers saves, against transformers' logits. `-s` shows the gaps."""

import json

import llama_cpp
import numpy as np
import pytest
import torch
import transformers

from engine.backends.cpu.device import CpuDevice
from engine.backends.oracle import OracleDevice
from engine.files import locate
from testkit.drafting import Rig
from tests.engine.files.checkpoints import TOKENIZER, TOKENIZER_CONFIG
from tests.engine.files.family_checkpoints import CONFIGS
from tests.oracles.test_families import save
from tests.oracles.test_qwen import gap, randomise

PROMPT = np.random.default_rng(0).integers(3, 256, 83).tolist()  # Several windows, whose first page is then freed.
PASSES = 3


def save_assistant(folder, target, *, has_clusters):
    text = CONFIGS["gemma4"] | {key: target[key] for key in ("attention_k_eq_v", "num_global_key_value_heads")}
    text |= {"hidden_size": 32, "vocab_size_per_layer_input": 0, "final_logit_softcapping": None}
    # All the clusters are read, so they change no logit.
    clusters = {"use_ordered_embeddings": has_clusters, "num_centroids": 1, "centroid_intermediate_top_k": 1}
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=64, **clusters)
    model = transformers.Gemma4AssistantForCausalLM(config).eval()
    randomise(model)
    for name, values in model.state_dict().items():
        if name.endswith("layer_scalar"):
            values.uniform_(0.5, 1.5)
        elif "q_norm" in name:
            values /= len(values) ** 0.5
        elif name.endswith("token_ordering"):
            values.copy_(torch.randperm(len(values)))
    model.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    (folder / "tokenizer_config.json").write_text(json.dumps(TOKENIZER_CONFIG))
    return model


@torch.no_grad()
def transformers_drafts(target, assistant, tokens, window_tokens):
    """The logits of each pass after `tokens`, of which the target has read all but the last."""
    read = target.model(torch.tensor([tokens[:-1]]), return_shared_kv_states=True, use_cache=False)
    # While it decodes, transformers' cache holds one window. Parkade's is in f16.
    starts = {"sliding_attention": -window_tokens, "full_attention": 0}
    caches = {
        kind: tuple(each[:, :, starts[kind] :].half().float() for each in pair)
        for kind, pair in read.shared_kv_states.items()
    }
    state, token, position = read.last_hidden_state[:, -1:], torch.tensor([tokens[-1:]]), [[len(tokens) - 1]]
    for _ in range(PASSES):
        joined = torch.cat([target.get_input_embeddings()(token), state], dim=-1)
        result = assistant(inputs_embeds=joined, position_ids=torch.tensor(position), shared_kv_states=caches)
        state, token = result.last_hidden_state, result.logits.argmax(dim=-1)
        yield result.logits[0].numpy()


@pytest.mark.parametrize("family", ["gemma4", "gemma4-e"])
def test_an_assistant_gives_transformers_logits(folder, family):
    config, own_folder = CONFIGS[family], folder.with_name("assistant")
    save(folder, config)
    assistant = save_assistant(own_folder, config, has_clusters=family == "gemma4-e")
    target, paths = transformers.AutoModelForCausalLM.from_pretrained(folder), (folder, own_folder)
    target_path, draft_path = (locate(str(each), "F32") for each in paths)
    for device in (CpuDevice(1), OracleDevice()):
        with Rig(target_path, device, draft=str(draft_path), budget=PASSES, ubatch_size=40) as rig:
            seen, job = rig.watch_draft(), rig.submit(PROMPT, 9)
            rig.finish()
        for length in sorted(seen)[:4]:
            tokens = [*PROMPT, *job.output][:length]
            expected = np.vstack([*transformers_drafts(target, assistant, tokens, config["sliding_window"])])
            print(f"{family}, {type(device).__name__}, {length}: {gap(np.vstack(seen[length]), expected):.1e}")
            assert expected.std() > 0.5 and gap(np.vstack(seen[length]), expected) < 5e-3
        assert len(seen) >= 4

    # llama.cpp refuses a file whose keys or tensors are not those of its own converter.
    loaded = llama_cpp.llama_model_load_from_file(bytes(draft_path), llama_cpp.llama_model_default_params())
    assert loaded
    llama_cpp.llama_model_free(loaded)
