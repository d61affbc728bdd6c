"""DeepSeek-V4's MTP block and DSpark in llama.cpp, fed as its own speculation feeds them. Run with `-s` for figures.

They are compared with the plain twin, which the other tests hold Parkade to. Here the twin does not round its cache.
"""

import llama_cpp as llama
import numpy as np
import pytest

from testkit.models.deepseek import DSPARK, STREAMS, TINY, write_deepseek, write_dspark
from tests.oracles.llama_drafts import copied, decode
from tests.support import plain_deepseek
from tests.support.plain_deepseek import PlainDeepSeek

TOKENS = list(range(20, 90))


@pytest.fixture(autouse=True)
def unrounded_cache(monkeypatch):
    monkeypatch.setattr(plain_deepseek, "cached", lambda exact: exact)


def test_the_mtp_block(tmp_path, open_context):
    path, width = write_deepseek(tmp_path / "model.gguf", mtp=True), STREAMS * TINY.width
    target, block = open_context(path), open_context(path, ctx_type=llama.LLAMA_CONTEXT_TYPE_MTP)
    for context in (target, block):
        llama.llama_set_embeddings_nextn(context, True, context is block)
    decode(target, 0, TOKENS[:-1])
    tokens, position, results = TOKENS[1:], 1, []
    states = copied(llama.llama_get_embeddings_nextn(target), len(tokens), width)
    for _ in range(3):
        decode(block, position, tokens, states)
        results.append(copied(llama.llama_get_logits_ith(block, -1), TINY.vocabulary))
        states = copied(llama.llama_get_embeddings_nextn_ith(block, len(tokens) - 1), 1, width)
        position, tokens = position + len(tokens), [results[-1].argmax()]
    print(gap := np.abs(results - PlainDeepSeek(path).mtp_logits(TOKENS, passes=3)).max())
    assert np.std(results) > 0.5 and gap < 1e-4


def test_dspark(tmp_path, open_context):
    paths, rows = (write_deepseek(tmp_path / "model.gguf"), write_dspark(tmp_path / "draft.gguf")), DSPARK["block_size"]
    target = open_context(paths[0])
    draft = open_context(paths[1], ctx_other=target)
    for layer in DSPARK["target_layers"]:
        llama.llama_set_embeddings_layer_inp(target, layer, True)
    llama.llama_set_embeddings_nextn(draft, True, True)
    llama.llama_set_causal_attn(draft, False)
    decode(target, 0, TOKENS[:-1])
    taps = (llama.llama_get_embeddings_layer_inp(target, layer) for layer in DSPARK["target_layers"])
    decode(draft, 0, vectors=np.hstack([copied(tap, len(TOKENS) - 1, TINY.width) for tap in taps]))
    decode(draft, len(TOKENS) - 1, [TOKENS[-1], *[DSPARK["mask_token"]] * (rows - 1)])
    logits = copied(llama.llama_get_logits(draft), rows, TINY.vocabulary)
    confidences = [llama.llama_get_embeddings_nextn_ith(draft, row)[0] for row in range(rows)]
    expected = PlainDeepSeek(paths[1]).dspark_logits(PlainDeepSeek(paths[0]), TOKENS)
    print(gaps := (np.abs(logits - expected[0]).max(), np.abs(np.subtract(confidences, expected[1])).max()))
    assert logits.std() > 0.5 and max(gaps) < 1e-4
