"""DFlash 2 and reduced vocabularies in llama.cpp, fed as its own speculation feeds them. Run with `-s` for figures."""

import llama_cpp as llama
import numpy as np
import pytest

from engine.backends.cpu.device import CpuDevice
from engine.models.drafts.base import DraftLayout
from testkit.models import drafts
from testkit.models.llama import VOCAB_SIZE, _vocabulary, write_llama
from tests.engine.speculation.watching import UnroundedOracle, first_proposal
from tests.oracles.llama_drafts import copied, decode

PROMPT = range(20, 90)
WIDTH = 288  # llama.cpp returns a row's 16 tokens and 256 scores in the place of its hidden state.
WIDE = drafts.TINY | {"hidden_size": WIDTH}
TAPS = (1, 2)  # llama.cpp names a tap by the layer that it feeds.


@pytest.fixture(autouse=True)
def unquantised(monkeypatch):
    """Parkade may quantise a draft of floats as it loads, and llama.cpp does not."""
    monkeypatch.setattr(DraftLayout, "_loaded_type", lambda layout, matrix: matrix.type)


@pytest.fixture
def target(tmp_path):
    return write_llama(tmp_path / "target.gguf", width=WIDTH, layers=3, head_dim=32)


def in_both_formats(tmp_path, config):
    needed = _vocabulary() | {"dflash.context_length": 2048, "dflash.attention.value_length": config["head_dim"]}
    gguf = drafts.write_draft_gguf(tmp_path / "draft.gguf", config, "dflash", metadata=needed)
    return gguf, drafts.write_checkpoint(tmp_path / "checkpoint", config)


def drafted_by_llama(open_context, target_path, draft_path, anchor, rows):
    """Return the draft's context, after it has run the block that follows PROMPT."""
    target = open_context(target_path)
    draft = open_context(draft_path, ctx_other=target)
    for layer in TAPS:
        llama.llama_set_embeddings_layer_inp(target, layer, True)
    llama.llama_set_embeddings_nextn(draft, True, False)
    llama.llama_set_causal_attn(draft, False)
    decode(target, 0, PROMPT)
    taps = (llama.llama_get_embeddings_layer_inp(target, layer) for layer in TAPS)
    decode(draft, 0, vectors=np.hstack([copied(tap, len(PROMPT), WIDTH) for tap in taps]))
    decode(draft, len(PROMPT), [anchor, *[256] * (rows - 1)])
    return draft


def softmax(scores):
    exps = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return exps / exps.sum(axis=-1, keepdims=True)


@pytest.mark.parametrize("changes", [{}, drafts.REDUCED], ids=["whole", "reduced"])
@pytest.mark.parametrize("sizes", [{}, {"conv_kernel_size": 3, "conv_group_size": 9, "selector_top_k": 5}])
def test_dflash_2_guesses_and_scores_as_llama_cpp_does(tmp_path, open_context, target, changes, sizes):
    config = WIDE | drafts.DFLASH2 | changes
    config["dflash_config"] = config["dflash_config"] | sizes
    count, (gguf, checkpoint) = config["dflash_config"]["selector_top_k"], in_both_formats(tmp_path, config)
    for draft, device, tolerance in (
        (gguf, UnroundedOracle(), 1e-4),
        (checkpoint, UnroundedOracle(), 1e-4),
        (gguf, CpuDevice(1), 1e-2),  # Its cache is f16.
    ):
        anchor, proposal, _ = first_proposal(target, device, draft, PROMPT)
        device.close()
        context = drafted_by_llama(open_context, target, gguf, anchor, 8)
        lattice = copied(llama.llama_get_embeddings_nextn(context), 8, WIDTH)[1:]
        tokens, scores = lattice[:, :count].astype(int), lattice[:, count : count * (count + 1)].reshape(7, count, -1)
        walk, place, gap = [], 0, 0.0
        for depth, probabilities in enumerate(softmax(scores)):
            walk.append(tokens[depth, place := probabilities[place].argmax()])
            for parent, expected in zip(tokens[depth - 1], probabilities, strict=True):
                ours = dict(proposal.after(depth, parent) if depth else proposal.levels[0])
                assert ours.keys() <= set(tokens[depth])
                is_kept = np.isin(tokens[depth], list(ours))
                assert expected[~is_kept].max(initial=0) < 2e-4
                gap = max(gap, np.abs([ours[token] for token in tokens[depth, is_kept]] - expected[is_kept]).max())
        print(f"{gap:.1e}")
        assert proposal.best_path == walk and gap < tolerance
        # The selector must matter, or this would pass without it.
        assert np.ptp(softmax(scores), axis=1).max() > 0.1


@pytest.mark.parametrize("kind", [{"is_causal": False}, drafts.DSPARK], ids=["dflash", "dspark"])
def test_a_reduced_vocabulary_gives_llama_cpps_tokens(tmp_path, open_context, target, kind):
    config = WIDE | kind | drafts.REDUCED
    paths, rows = in_both_formats(tmp_path, config), config["block_size"]
    for draft in paths:
        anchor, proposal, logits = first_proposal(target, UnroundedOracle(), draft, PROMPT)
        context = drafted_by_llama(open_context, target, paths[0], anchor, rows)
        expected = copied(llama.llama_get_logits(context), rows, VOCAB_SIZE)[-len(logits) :]
        print(f"{(gap := np.abs(logits - expected[:, np.isfinite(expected[0])]).max()):.1e}")
        assert gap < 1e-4 and len(logits) >= rows - 1
        assert [[each.token for each in level] for level in proposal.levels] == np.argsort(-expected)[:, :8].tolist()
