"""`hf:` names, through the real client, against a hub on the loopback interface."""

import hashlib
import json
import os
import shutil
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from huggingface_hub import constants

from engine import ModelFileError
from engine.compression.heads import open_drafter
from engine.files import ModelFile, locate, remote_file
from engine.files.blocks import BlockType
from engine.files.drafts import open_draft
from engine.models.model import open_model
from engine.settings import EngineSettings
from testkit.models import drafts
from testkit.models.llama import write_llama
from testkit.models.vision import write_seeing
from testkit.server import eventually
from tests.engine.files.checkpoints import TOKENIZER, write_checkpoint
from tests.engine.files.probes import LIMIT_FILES, LOCATE, refusal, run_python, start_python
from tests.engine.files.test_cache_v1 import SAMPLING, large_files, old_conversion, old_link
from tests.engine.files.test_split import write_split

pytestmark = pytest.mark.slow


COMMIT = "c0ffee" + "0" * 34


class Hub(ThreadingHTTPServer):
    """Holds the one repository acme/tiny."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.downloads = []
        self.requests = 0
        self.has_ranges = True
        self.range_bytes = 0
        self.gated = False
        self.hangs_up = False
        self.stalls = False  # Halfway through a file, until the client has gone.

    def offer_ggufs(self, *names):
        self.files |= {name: name.encode() for name in names}

    def offer_files(self, *paths):
        self.files |= {path.name: path.read_bytes() for path in paths}

    def offer_checkpoint(self, folder, **changes):
        write_checkpoint(folder, **changes)
        self.offer_files(*folder.iterdir())


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        name = path.removeprefix(f"/acme/tiny/resolve/{COMMIT}/")
        if hub.hangs_up:
            self.close_connection = True
        elif path == "/api/models/acme/tiny":
            siblings = [{"rfilename": name, "size": len(content)} for name, content in hub.files.items()]
            self.reply(200, json.dumps({"id": "acme/tiny", "sha": COMMIT, "siblings": siblings}).encode())
        elif name not in hub.files:
            self.reply(404, error="EntryNotFound" if name != path else "RepoNotFound")
        elif hub.gated:
            self.reply(401, error="GatedRepo")
        elif hub.has_ranges and (asked := self.headers["Range"]):
            first, last = map(int, asked.removeprefix("bytes=").split("-"))
            hub.range_bytes += len(content := hub.files[name][first : last + 1])
            self.reply(206, content)
        else:
            hub.downloads += [name] if self.command == "GET" else []
            self.reply(200, hub.files[name], stalls=hub.stalls)

    do_HEAD = do_GET

    def reply(self, status, body=b"", error="", stalls=False):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body[: len(body) // 2] if stalls else body)
                if stalls:
                    self.rfile.read()

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, cache_home, monkeypatch):
    with Hub() as hub:
        # The client reads its environment once, on import; the variables are for child processes.
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        yield hub
        hub.shutdown()


MANY = ["t-BF16.gguf", "t-f16.gguf", "t-Q4_K_M.gguf", "t-Q6_K.gguf", "t-Q6_K_L.gguf", "t.q8_0.gguf", "mmproj-F16.gguf"]
SPLIT = ["t-Q4_K_M-00001-of-00002.gguf", "t-Q4_K_M-00002-of-00002.gguf"]


@pytest.mark.parametrize(
    ("files", "suffix", "chosen"),
    [
        (MANY, "", "t-Q4_K_M.gguf"),
        (MANY, ":Q8_0", "t.q8_0.gguf"),
        (MANY, ":F16", "t-f16.gguf"),
        (MANY, ":q6_k", "t-Q6_K.gguf"),
        (MANY, ":t-BF16.gguf", "t-BF16.gguf"),
        (["t-F16.gguf", "t-Q8_0.gguf"], "", "t-Q8_0.gguf"),
        (["sub/only.gguf", "mmproj-t-Q8_0.gguf", "imatrix.gguf", "README.md"], "", "sub/only.gguf"),
        ([*SPLIT, "t-Q4_K_M.gguf"], ":Q4_K_M", "t-Q4_K_M.gguf"),
        (["M-Q4_0.gguf", "mtp-M-Q8_0.gguf"], "", "M-Q4_0.gguf"),
        (["M-Q4_0.gguf", "dflash-M-Q4_K_M.gguf", "DSpark-M-Q8_0.gguf", "eagle3-M-Q8_0.gguf"], "", "M-Q4_0.gguf"),
        (["M-Q8_0.gguf", "mtp-M-Q8_0.gguf"], ":Q8_0", "M-Q8_0.gguf"),
        (["M-Q8_0.gguf", "mtp-M-Q8_0.gguf"], ":mtp-M-Q8_0.gguf", "mtp-M-Q8_0.gguf"),
        (["M-Q4_0.gguf", "M-MTP-Q4_K_M.gguf"], "", "M-MTP-Q4_K_M.gguf"),  # As large as a model, so it is one.
    ],
)
def test_one_gguf_is_chosen_and_downloaded(hub, files, suffix, chosen):
    hub.offer_ggufs(*files)
    assert locate(f"hf:acme/tiny{suffix}").read_text() == chosen
    assert hub.downloads == [chosen]


@pytest.mark.parametrize(
    ("files", "suffix", "defect"),
    [
        (["a-F16.gguf", "a-Q5_0.gguf"], "", "name one of a-F16.gguf, a-Q5_0.gguf"),
        (["a-F16.gguf"], ":Q8_0", "no single file matches Q8_0; after a colon, name one of a-F16.gguf"),
        (["a-Q8_0.gguf", "b-Q8_0.gguf", "b-F16.gguf"], ":q8_0", "name one of a-Q8_0.gguf, b-Q8_0.gguf"),
        ([SPLIT[1], "t-Q8_0.gguf"], ":Q4_K_M", f"the repository lacks {SPLIT[0]}"),
        ([*SPLIT, "t-Q8_0.gguf"], ":F16", f"name one of {SPLIT[0]}, t-Q8_0.gguf"),
        (["M-Q4_0.gguf", "mtp-M-Q8_0.gguf"], ":Q8_0", "name one of M-Q4_0.gguf"),
        (["dflash-M-Q8_0.gguf"], "", "no model, only files that go with one: dflash-M-Q8_0.gguf"),
        (["config.json", "pytorch_model.bin"], "", "neither a GGUF file nor a safetensors checkpoint"),
    ],
)
def test_without_a_clear_choice_nothing_is_downloaded(hub, files, suffix, defect):
    hub.offer_ggufs(*files)
    assert defect in refusal(locate, f"hf:acme/tiny{suffix}")
    assert hub.downloads == []


@pytest.mark.parametrize(
    ("suffix", "convert_to", "kind"), [("", None, "Q8_0"), (":f16", None, "F16"), ("", "F32", "F32")]
)
def test_only_a_checkpoints_own_files_are_fetched(hub, folder, suffix, convert_to, kind):
    hub.offer_checkpoint(folder, shards=2)
    needed = set(hub.files)
    hub.files |= dict.fromkeys(["consolidated.safetensors", "onnx/config.json", "original/model.safetensors"], b"x")
    path = locate(f"hf:acme/tiny{suffix}", convert_to)
    assert (path.name, ModelFile(path).tensors["output.weight"].type.name) == (f"tiny-{kind}.gguf", kind)
    assert set(hub.downloads) == needed


@pytest.mark.parametrize(
    ("suffix", "model_type", "defect"), [("", "mamba", "'mamba'"), (":Q4_K_M", "llama", "quantize")]
)
def test_a_refusal_comes_before_the_weights(hub, folder, suffix, model_type, defect):
    hub.offer_checkpoint(folder, config={"model_type": model_type})
    assert defect in refusal(locate, f"hf:acme/tiny{suffix}")
    assert "model.safetensors" not in hub.downloads


def test_a_checkpoints_tokenizer_is_refused_before_its_weights(hub, folder):
    hub.offer_checkpoint(folder)
    hub.files["tokenizer.json"] = json.dumps(TOKENIZER | {"normalizer": {"type": "Lowercase"}}).encode()
    assert "tokenizer.json" in refusal(locate, "hf:acme/tiny")
    assert "model.safetensors" not in hub.downloads


ON_HUB = EngineSettings(model="hf:acme/tiny")
TQ2_0 = BlockType("TQ2_0", 35, 256, 66)


@pytest.mark.parametrize(
    ("changes", "defect"),
    [
        ({"metadata": {"general.architecture": "deepseek41"}}, "unsupported architecture 'deepseek41'"),
        ({"metadata": {"llama.attention.causal": False}}, "llama.attention.causal is false"),
        ({"metadata": {"tokenizer.ggml.pre": "made-up"}}, "'made-up'"),
        ({"metadata": {"general.sampling.mirostat": 2}}, "mirostat"),
        ({"tensors": {"output.weight": (np.zeros((2, 66), np.uint8), TQ2_0)}}, "unsupported type TQ2_0"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "blk.1.ffn_up.weight"),
    ],
)
def test_an_unsupported_gguf_is_refused_from_its_header(hub, tmp_path, monkeypatch, changes, defect):
    monkeypatch.setattr(remote_file, "CHUNK_BYTES", 30_000)  # So that reads span chunks.
    hub.offer_files(write_llama(tmp_path / "t.gguf", **changes))
    message = refusal(open_model, ON_HUB)
    assert message.startswith("hf:acme/tiny/t.gguf: ") and defect in message
    assert hub.downloads == [] and 0 < hub.range_bytes < len(hub.files["t.gguf"]) / 4


def test_an_unsupported_draft_or_prompt_drafter_is_refused_from_its_header(hub, tmp_path):
    hub.offer_files(write_llama(tmp_path / "t.gguf", metadata={"general.architecture": "glm5-next"}))
    model = str(write_llama(tmp_path / "target.gguf"))
    assert "'glm5-next'" in refusal(open_model, EngineSettings(model=model, draft="hf:acme/tiny"))
    settings = EngineSettings(model=model, prefill_drafter="hf:acme/tiny", prefill_compression="always")
    assert "'glm5-next'" in refusal(open_drafter, settings, "cpu")
    assert hub.downloads == []


def test_the_header_of_every_part_is_checked_before_any_is_downloaded(hub, tmp_path):
    hub.offer_files(*write_split(tmp_path / "parts"))
    seen = []
    first = locate("hf:acme/tiny", check=lambda file: seen.append((list(file.tensors), list(hub.downloads))))
    assert seen == [(list("abcde"), [])]

    first.with_name(last := hub.downloads[-1]).unlink()
    hub.files[last], hub.downloads = hub.files[last][:-40], []
    assert f"{last}: cut short" in refusal(open_model, ON_HUB)
    assert hub.downloads == []


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_supported_gguf_is_downloaded_and_then_needs_no_hub(hub, tmp_path, has_ranges):
    hub.offer_files(write_llama(tmp_path / "t.gguf"))
    hub.has_ranges = has_ranges
    assert open_model(ON_HUB).file.path.read_bytes() == hub.files["t.gguf"]
    hub.requests = 0
    assert (open_model(ON_HUB).layer_count, hub.requests) == (2, 0)


def test_a_second_start_needs_neither_the_hub_nor_its_library(hub):
    hub.offer_ggufs(*MANY)
    path, requests = locate("hf:acme/tiny"), hub.requests
    source = "import sys, engine.files; print(engine.files.locate('hf:acme/tiny'), 'huggingface_hub' in sys.modules)"
    assert run_python(source) == f"{path} False"
    assert hub.requests == requests


def test_a_deleted_file_is_fetched_again(hub, tmp_path):
    hub.offer_ggufs(*MANY)
    locate("hf:acme/tiny")
    shutil.rmtree(tmp_path / "hub")
    assert locate("hf:acme/tiny").read_text() == "t-Q4_K_M.gguf"


@pytest.mark.parametrize("suffix", ["", ":q4_k_m", f":{SPLIT[1]}"])
def test_every_part_of_a_split_model_is_fetched_and_kept_whole(hub, suffix):
    parts = [f"Q4_K_M/{name}" for name in SPLIT]
    hub.offer_ggufs(*parts, "t-Q8_0.gguf")
    first = locate(f"hf:acme/tiny{suffix}")
    assert (first.read_text(), hub.downloads) == (parts[0], parts)
    first.with_name(SPLIT[1]).unlink()
    assert locate(f"hf:acme/tiny{suffix}").with_name(SPLIT[1]).read_text() == parts[1]


def test_files_at_hand_serve_while_the_hub_is_away(hub):
    hub.offer_ggufs(*MANY)
    locate("hf:acme/tiny:Q8_0")
    hub.hangs_up = True
    assert locate("hf:acme/tiny").name == "t.q8_0.gguf"
    assert f"cannot reach {hub.url}" in refusal(locate, "hf:acme/tiny:F16")
    hub.hangs_up = False
    assert locate("hf:acme/tiny").name == "t-Q4_K_M.gguf"


def test_failures_are_one_line(hub, monkeypatch):
    hub.offer_ggufs(*MANY)
    assert refusal(locate, "hf:acme/typo").startswith("hf:acme/typo: no such repository")
    assert "no safetensors checkpoint to convert" in refusal(locate, "hf:acme/tiny", "F16")
    assert "give only one" in refusal(locate, "hf:acme/tiny:Q8_0", "F16")
    hub.gated = True
    assert "gated" in refusal(locate, "hf:acme/tiny")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5))
    assert "but 5 are free; HF_HOME" in refusal(locate, "hf:acme/tiny")
    hub.hangs_up = True
    assert f"cannot reach {hub.url}" in refusal(locate, "hf:acme/other")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE is set" in refusal(locate, "hf:acme/other")


@pytest.mark.parametrize("name", ["hf:", "hf:tiny", "hf:a/b/c", "hf:../b", "hf:a/b:", "hf:a/b\n"])
def test_a_malformed_name_is_refused(hub, name):
    assert "write hf:owner/repo" in refusal(locate, name)
    assert hub.requests == 0


def test_a_block_draft_is_fetched_as_it_is(hub, tmp_path):
    folder = drafts.write_checkpoint(tmp_path / "draft", drafts.TINY | drafts.DFLASH2)
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert open_draft("hf:acme/tiny").tensors["fc.weight"].shape == (64, 128)
    hub.hangs_up = True
    assert open_draft("hf:acme/tiny").integer("dflash.block_size") == 8


@pytest.mark.parametrize("small", ["M-DFlash-Q8_0.gguf", "MTP/M-Q8_0.gguf", "M-LoRA-Q8_0.gguf", "M-vision-Q8_0.gguf"])
def test_a_small_file_with_a_companions_name_is_not_the_model(hub, small):
    hub.files = {"M-Q4_0.gguf": bytes(100), small: bytes(10)}
    assert locate("hf:acme/tiny").name == "M-Q4_0.gguf"


def test_one_name_gives_the_model_and_its_draft_and_both_are_remembered(hub):
    hub.offer_ggufs("M-Q4_K_M.gguf", "dflash-M-Q8_0.gguf", "mtp-M-Q8_0.gguf")
    for _ in range(2):
        hub.requests = 0
        assert locate("hf:acme/tiny").name == "M-Q4_K_M.gguf"
        assert locate("hf:acme/tiny", as_draft=True).name == "dflash-M-Q8_0.gguf"
    assert hub.requests == 0
    assert locate("hf:acme/tiny:Q4_K_M", as_draft=True).name == "M-Q4_K_M.gguf"


def downloaded(tmp_path, *names):
    snapshot = tmp_path / "hub" / "models--acme--tiny" / "snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    for name in names:
        (snapshot / name).write_text(name)
    return snapshot


def test_an_old_link_to_a_draft_is_not_taken_for_the_model(hub, tmp_path, cache_home):
    hub.offer_ggufs("M-Q4_0.gguf", "mtp-M-Q8_0.gguf")
    old_link(cache_home, "hf:acme%2Ftiny", downloaded(tmp_path, "mtp-M-Q8_0.gguf") / "mtp-M-Q8_0.gguf")
    assert locate("hf:acme/tiny").name == "M-Q4_0.gguf"


@pytest.mark.parametrize("name", ["M-Q4_0.gguf", "M-MTP-Q4_0.gguf"])
def test_an_old_link_to_a_model_opens_without_the_hub(hub, tmp_path, cache_home, name):
    hub.hangs_up, path = True, downloaded(tmp_path, name) / name
    old_link(cache_home, "hf:acme%2Ftiny", path)
    assert locate("hf:acme/tiny") == path


@pytest.mark.parametrize("has_source", [True, False])
def test_an_old_conversion_opens_without_the_hub_and_is_redone_if_its_source_is_here(
    hub, tmp_path, cache_home, has_source
):
    write_checkpoint(snapshot := downloaded(tmp_path), files=SAMPLING)
    old_link(cache_home, "hf:acme%2Ftiny as F16", old := old_conversion(cache_home, snapshot, "tiny-F16.gguf"))
    if not has_source:
        (snapshot / "model.safetensors").unlink()
    assert locate("hf:acme/tiny", "F16") == old
    assert ModelFile(old).integer("general.sampling.top_k", None) == (20 if has_source else None)
    assert (hub.requests, large_files(cache_home)) == (0, [old])


def files_under(folder):
    return [
        path for path in folder.rglob("*") if path.is_file() and not path.is_symlink() and path.stat().st_size > 999
    ]


@pytest.fixture
def child_variables(hub, tmp_path):
    return os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}


def test_a_killed_download_is_never_taken_for_the_model_and_leaves_nothing_behind(hub, tmp_path, child_variables):
    hub.offer_ggufs("other.gguf")
    hub.files["t-Q8_0.gguf"], hub.stalls = bytes(range(256)) * 100_000, True
    with start_python(LOCATE, "hf:acme/tiny:Q8_0", env=child_variables) as start:
        try:
            [piece] = eventually(lambda: files_under(tmp_path / "hub"))
            hub.stalls = False
            locate("hf:acme/tiny:other")
            assert piece.exists()
        finally:
            start.kill()
    path = locate("hf:acme/tiny:Q8_0")
    assert path.read_bytes() == hub.files["t-Q8_0.gguf"]
    assert files_under(tmp_path / "hub") == [path.resolve()]


def test_a_disk_that_fills_during_a_download_is_named_and_the_next_start_is_clean(hub, tmp_path, child_variables):
    hub.files["t.gguf"] = bytes(range(256)) * 1000
    source = LIMIT_FILES.format(action="SIG_IGN") + LOCATE
    _, errors = start_python(source, "hf:acme/tiny", env=child_variables).communicate()
    assert f"cannot download t.gguf: File too large in {tmp_path / 'hub'}; HF_HOME can name another place" in errors
    assert locate("hf:acme/tiny").read_bytes() == hub.files["t.gguf"]


def test_a_repositorys_image_encoder_comes_with_its_model_unless_it_is_declined(hub, tmp_path):
    model, mmproj = write_seeing(tmp_path, "qwen35")
    hub.files = {"t-Q4_K_M.gguf": model.read_bytes(), "mmproj-BF16.gguf": b"", "mmproj-F16.gguf": mmproj.read_bytes()}
    assert open_model(EngineSettings(model="hf:acme/tiny", no_mmproj=True)).encoder is None
    assert hub.downloads == ["t-Q4_K_M.gguf"]
    assert (
        open_model(EngineSettings(model=str(model), mmproj="hf:acme/tiny")).encoder.file.path.name == "mmproj-F16.gguf"
    )
    assert open_model(EngineSettings(model="hf:acme/tiny")).encoder is not None
    requests = hub.requests
    assert open_model(EngineSettings(model="hf:acme/tiny")).encoder is not None
    assert (hub.requests, hub.downloads) == (requests, ["t-Q4_K_M.gguf", "mmproj-F16.gguf"])


@pytest.mark.parametrize("others", [{}, {"mmproj-F16.gguf": b"damaged"}], ids=["missing", "damaged"])
def test_a_model_without_a_usable_encoder_reads_text_unless_the_encoder_was_asked_for(hub, tmp_path, others):
    hub.files = {"t-Q4_K_M.gguf": write_seeing(tmp_path, "qwen35")[0].read_bytes(), **others}
    assert open_model(EngineSettings(model="hf:acme/tiny")).encoder is None
    requests = hub.requests
    assert open_model(EngineSettings(model="hf:acme/tiny")).encoder is None
    assert hub.requests == requests
    with pytest.raises(ModelFileError):
        open_model(EngineSettings(model="hf:acme/tiny", mmproj="hf:acme/tiny"))
