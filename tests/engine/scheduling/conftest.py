import copy
from functools import partial

import pytest

from engine.execution import sampling
from engine.files import ModelFile
from engine.models.drafts import SmallDraft
from engine.models.model import Model
from engine.models.pooled_model import PooledModel
from engine.models.scoring_model import ScoringModel
from engine.models.vision.encoder import TokenLimits
from engine.models.vision.qwen import QwenEncoder
from engine.programs.kv_config import CacheType, KVConfig
from engine.programs.operands import PageKind
from engine.units import MIB
from testkit.models.embedders import write_bert
from testkit.models.families import write_family
from testkit.models.llama import write_llama
from testkit.models.stand_ins import QWEN36_27B
from testkit.models.vision import write_encoder


@pytest.fixture(autouse=True)
def early_histories(monkeypatch):
    """Most simulated answers are too short to be stored on the device otherwise."""
    monkeypatch.setattr(sampling, "STORED_AT_ONCE_TOKENS", 2)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Light in weights but heavy in state: pages of 512 KiB, four to a slab, and megabytes of scratch."""
    path = tmp_path_factory.mktemp("models") / "wide.gguf"
    return Model(ModelFile(write_llama(path, width=32, heads=8, kv_heads=8, head_dim=128, weight_type="Q8_0")))


@pytest.fixture(scope="session")
def hybrid(model):
    """The same, as the scheduler would see it if it also kept recurrent state."""
    hybrid = copy.copy(model)
    hybrid.recurrent_bytes = 3 * MIB // 2
    return hybrid


@pytest.fixture(scope="session")
def windowed(model, drafted):
    """The same with sliding windows: on every layer, beside a draft, and beside longer pages and recurrent state."""
    beside_draft, beside_state = copy.copy(drafted), Model(model.file, KVConfig(window_tokens=200))
    beside_draft.page_bytes = drafted.page_bytes | {PageKind(1, window_tokens=64): MIB // 4}
    beside_state.recurrent_bytes = MIB // 2
    beside_state.page_bytes = {
        PageKind(page_tokens=128): MIB // 2,
        PageKind(1, window_tokens=200): MIB // 2,
        PageKind(2, window_tokens=7): MIB // 8,
    }
    return Model(model.file, KVConfig(window_tokens=100)), beside_draft, beside_state


@pytest.fixture(scope="session")
def tailed(model, drafted):
    """The same with an exact tail: in KVarN, in KVarN beside a draft, and in q8_0 beside recurrent state."""
    kvarn = KVConfig.of(CacheType.kvarn8, CacheType.kvarn8, 20)
    beside_state = Model(model.file, KVConfig.of(CacheType.q8_0, CacheType.q8_0, 70))
    beside_state.recurrent_bytes = MIB // 2
    take_draft = partial(SmallDraft, drafted.draft.layout.file)
    return Model(model.file, kvarn), Model(model.file, kvarn, take_draft), beside_state


@pytest.fixture(scope="session")
def drafted(model, tmp_path_factory):
    """The same, with a draft of 3 MiB."""
    path = write_llama(tmp_path_factory.mktemp("models") / "draft.gguf", layers=1, width=256, ffn=768, kv_heads=1)
    return Model(model.file, take_draft=partial(SmallDraft, ModelFile(path)))


@pytest.fixture(scope="session")
def deep(drafted, tmp_path_factory):
    """Models with layers enough for three cards and the host: a plain one, a hybrid, and one with a draft."""
    path = tmp_path_factory.mktemp("models") / "deep.gguf"
    file = ModelFile(write_llama(path, layers=4, width=32, heads=8, kv_heads=8, head_dim=128, weight_type="Q8_0"))
    hybrid = Model(file)
    hybrid.recurrent_bytes = 3 * MIB // 2
    return Model(file), hybrid, Model(file, take_draft=partial(SmallDraft, drafted.draft.layout.file))


@pytest.fixture(scope="session")
def with_experts(drafted, tmp_path_factory):
    """Models with 3 MiB of experts in each of three layers: a plain one, a hybrid, and one with a draft."""
    sizes = {"layers": 3, "width": 128, "heads": 8, "kv_heads": 4, "head_dim": 128, "ffn": 512}
    path = tmp_path_factory.mktemp("models") / "experts.gguf"
    file = ModelFile(write_family(path, "mixtral", weight_type="Q8_0", experts=16, used_experts=2, **sizes))
    hybrid = Model(file)
    hybrid.recurrent_bytes = 3 * MIB // 2
    return Model(file), hybrid, Model(file, take_draft=partial(SmallDraft, drafted.draft.layout.file))


@pytest.fixture(scope="session")
def drafter(tmp_path_factory):
    """With its window, it needs about 6 MiB."""
    path = write_llama(tmp_path_factory.mktemp("models") / "drafter.gguf", layers=1, width=256, ffn=768, kv_heads=1)
    return ScoringModel(ModelFile(path), None)


@pytest.fixture(scope="session")
def embedders(model, tmp_path_factory):
    """An encoder whose longer inputs need megabytes of scratch, and the usual model as an embedder."""
    path = tmp_path_factory.mktemp("models") / "bert.gguf"
    bert = write_bert(path, "last", width=128, ffn=4096, context=1024, weight_type="Q8_0")
    return PooledModel(ModelFile(bert), "last"), PooledModel(model.file, "last")


@pytest.fixture(scope="session")
def seeing(model, drafted, tmp_path_factory):
    """The same with an encoder of over 2 MiB: with recurrent state, a draft, and a window in which images are whole."""
    path = write_encoder(tmp_path_factory.mktemp("models") / "mmproj.gguf", "qwen35", 32, ffn=6000)
    encoder = QwenEncoder(ModelFile(path), 32, TokenLimits())
    hybrid, windowed = Model(model.file, encoder=encoder), Model(model.file, KVConfig(window_tokens=100), None, encoder)
    hybrid.recurrent_bytes, windowed.has_bidirectional_images = 3 * MIB // 2, True
    return (
        hybrid,
        Model(model.file, take_draft=partial(SmallDraft, drafted.draft.layout.file), encoder=encoder),
        windowed,
    )


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """The 27B's shapes."""
    return Model(ModelFile(QWEN36_27B.write(tmp_path_factory.mktemp("headers"), header_only=True)))
