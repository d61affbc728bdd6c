"""A draft's head reads only the likely part of a large vocabulary."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import engine
from engine.files import ModelFile
from engine.models.drafts import base
from engine.protocol.constraint import allows
from engine.speculation import likely_tokens
from engine.speculation.likely_tokens import LikelyTokens
from engine.text import Tokenizer
from testkit.drafting import Rig
from testkit.models.llama import EOS

SIZE = 248_320
ENGLISH = np.random.default_rng(0).integers(0, 30_000, 3000).tolist()


@pytest.fixture
def likely(files):
    return LikelyTokens(SIZE, ModelFile(files["dense"]))


def test_a_rare_token_is_read_while_it_is_recent(likely):
    recent, old = likely.after([*ENGLISH, 200_000, *ENGLISH[:2000]]), likely.after([200_000, *ENGLISH])
    assert allows(recent, 200_000) and not allows(old, 200_000)
    assert np.count_nonzero(recent) == np.count_nonzero(old) + 1 == 32_768 // 32 + 1


def test_a_few_tokens_of_another_script_open_their_whole_region(likely):
    mask = likely.after([*ENGLISH, *range(99_000, 104_000, 500)])
    assert all(allows(mask, token) for token in range(98_304, 106_496)) and not allows(mask, 110_000)


def test_a_token_that_only_the_target_has_is_no_trouble(likely):
    assert len(likely.after([SIZE + 100])) == SIZE // 32


@pytest.mark.parametrize(
    ("backend", "target", "draft"),
    [
        *((backend, "dense", "small") for backend in ("cpu", "cuda")),
        *(("cpu", "hybrid", draft) for draft in ("mtp", "dflash", "dflash2", "dspark")),
        ("cpu", "gemma", "assistant"),
    ],
)
def test_each_stream_gets_the_whole_heads_logits_for_its_own_likely_tokens(
    request, files, monkeypatch, backend, target, draft
):
    def first_pass():
        with Rig(files[target], request.getfixturevalue(backend), draft=str(files[draft]), budget=1) as rig:
            seen, jobs = rig.watch_draft(), [rig.submit([token] * 70, 3) for token in (130, 200)]
            rig.finish()
        return np.split(seen[71][0], 2), [rig.picks[job] for job in jobs]

    whole, expected = first_pass()
    for module in (base, likely_tokens):
        monkeypatch.setattr(module, "COMMON_TOKENS", 64)
    masked, picks = first_pass()
    assert picks == expected
    for token, logits, reference, (first, *_) in zip((130, 200), masked, whole, picks, strict=True):
        is_read = np.isfinite(logits).all(axis=0)
        assert {*np.flatnonzero(is_read) // 32} == {0, 1, token // 32, first.token // 32, EOS // 32}
        np.testing.assert_allclose(logits[:, is_read], reference[:, is_read], atol=1e-5)


def real_texts(shared, kind):
    if kind == "code":
        return [path.read_text()[:5000] for path in sorted(Path(engine.__file__).parent.glob("memory/[a-z]*.py"))]
    articles = json.loads((shared / f"xquad/xquad.{kind}.json").read_text())["data"]
    return [" ".join(each["context"] for each in article["paragraphs"])[:5000] for article in articles[1::2]]


@pytest.mark.slow
@pytest.mark.parametrize("vocabulary", ["SmolLM2", "llama-bpe", "qwen2", "gemma-4"])
def test_real_text_is_covered_by_a_part_of_the_head(shared, smollm_135m, vocabulary):
    """`-s` shows the figures that are in the manual."""
    path = Path(os.environ.get("LLAMA_CPP_SOURCE", ""), f"models/ggml-vocab-{vocabulary}.gguf")
    if vocabulary != "SmolLM2" and not path.exists():
        pytest.skip("needs a checkout of llama.cpp in LLAMA_CPP_SOURCE")
    file = ModelFile(smollm_135m if vocabulary == "SmolLM2" else path)
    tokenizer = Tokenizer(file)
    likely = LikelyTokens(tokenizer.size, file)
    for kind in ("en", "de", "zh", "code"):
        hits, shares = [], []
        for tokens in map(tokenizer.encode, real_texts(shared, kind)):
            for length in range(16, min(len(tokens), 900), 12):
                mask = likely.after(tokens[:length])
                hits += [allows(mask, token) for token in tokens[length : length + 4]]
                shares.append(np.count_nonzero(mask) / len(mask))
        print(f"{vocabulary}, {kind}: {np.mean(hits):.0%} of tokens, with {np.mean(shares):.0%} of the head")
        assert np.mean(hits) > 0.9 and np.mean(shares) < 0.92
