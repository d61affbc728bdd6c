"""Every flag of llama-server works, is ignored with a notice, or is refused with what to use."""

import os
import re
import shlex
from pathlib import Path

import pytest

from api.config.arguments import Takes
from api.config.settings import FLAGS, Settings
from api.config.sources import scan_server_arguments
from api.config.spelling_kinds import Ignored, Lacking
from api.config.spellings import HUB_FILE_FLAGS, SPELLINGS, TABLE
from testkit.models.qwen import write_qwen
from tests.api.config.test_configuration import complaint, parse
from tests.api.dialects.in_process import serve_here

# The flags of command lines that people have published, without their models, addresses and paths.
STARTING = [
    "-ngl 99 --split-mode layer --tensor-split 58,42 -c 102400 -fa on -ctk q4_0 -ctv q4_0 --spec-type draft-mtp "
    "--spec-draft-n-max 3 --spec-draft-p-min 0.75 -ub 256 -np 1 --jinja -t 8",
    "--alias a --ctx-size 131072 --flash-attn on --cache-type-k q8_0 --cache-type-v q8_0 --jinja -np 1",
    "-ngl 99 -c 16384 -fa on --jinja --reasoning-budget 0",
    "--jinja --ctx-size 16384 --temp 1.0 --top-p 0.95 --min-p 0.01 --top-k 40",
    "--jinja -c 8192 --no-mmproj",
    "--temp 0.6 --top-p 0.95 --top-k 20 --min-p 0.00 --kv-unified --cache-type-k q8_0 --cache-type-v q8_0 "
    "--flash-attn on --fit on --ctx-size 131072",
    "-ngl 99 -c 8192 -fa on -np 1 --spec-type draft-mtp --spec-draft-n-max 6",
    "--threads -1 --n-gpu-layers 99 --ctx-size 32768 --temp 0.1 --top-k 50 --top-p 0.1 --repeat-penalty 1.05 --jinja",
    "--jinja --threads 9 --threads-http 4 --flash-attn on --no-context-shift --presence-penalty 2.0 --ctx-size 65536 "
    "--n-predict 65536 --no-mmap --n-gpu-layers 999 --n-cpu-moe 44 --reasoning on --batch_size 1024 --ubatch_size 1024 "
    """--chat-template-kwargs '{"preserve_thinking":true}'""",
    "-c 1048576 --cache-type-k q4_0 --cache-type-v q4_0 --rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 262144 "
    "--flash-attn on --jinja",
    "-c 128000 --parallel 1 --flash-attn on --no-context-shift -ngl -1 --threads -1 --jinja --cache-type-k q5_1 "
    "--cache-type-v q5_1 --spec-default",
    "-c 262144 -ngl 99 -t 28 --batch-size 2048 --ubatch-size 512 --flash-attn auto --cache-type-k q4_0 --cache-type-v "
    "q4_0 --kv-unified --poll 0 --reasoning on --reasoning-format deepseek-legacy --spec-default --min-p 0.024",
    "-ctk f16 -ctv f16 -np 3 -fa on -c 393216 --top-k 0 --temp 1.0 --top-p 1.0 --min-p 0 --presence-penalty 0.5 "
    """--jinja -ngl 20000 --prio 3 --no-mmap --chat-template-kwargs '{"reasoning_effort": "high"}'""",
    "-c 32768 -fa on --no-mmap --mlock -b 4096 -ub 512 -t 6 -tb 8 --cpu-strict 1 --poll 100 --prio 3 --timeout 300",
    "--n-gpu-layers 0 --device none --no-kv-offload --no-op-offload --temp 0 --chat-template chatml --check-tensors "
    "--ctx-size 4096 --parallel 1 --offline",
    "--ctx-size 8192 --batch-size 512 --ubatch-size 256 --threads 12 --cpu-mask 0xffffff --n-gpu-layers 0 "
    "--flash-attn auto --chat-template chatml --cache-type-k q8_0 --cache-type-v q8_0",
    "--threads 8 --ctx-size 40960 --chat-template chatml --metrics --log-disable",
    "-c 32768 -t 8 --chat-template chatml --jinja --ui-mcp-proxy",
    "-ngl 99 -fa on -ctk bf16 -ctv bf16 -c 8192 -np 1 -b 4096 -ub 1024 --no-cache-prompt --fit off",
    "--n-gpu-layers 49 --no-mmap --ctx-size 131072 --rope-scaling yarn --rope-scale 4 --flash-attn",
]
# Each with the replacement that its refusal must name, and the same line after following that.
REFUSED = [
    (
        "--no-webui --offline -c 8192 -np 1 --no-jinja --chat-template chatml --flash-attn auto -b 1024 --keep 4",
        "remove it, to use the model's own template",
        ("--no-jinja", ""),
    ),
    (
        "--ctx-size 131072 --parallel 1 --override-kv qwen2.context_length=int:131072 --rope-scaling yarn "
        "--rope-scale 4 --yarn-orig-ctx 32768 --cache-type-k q8_0 --cache-type-v q8_0 --cache-ram 0 --jinja",
        "use --max-ctx",
        ("--override-kv qwen2.context_length=int:131072", "--max-ctx 131072"),
    ),
    (
        "-c 262144 -n 32768 --batch-size 4096 --parallel 4 --prio 3 --prio-batch 3 --no-mmap --mlock --no-perf "
        "--log-disable --jinja --reasoning-format none --context-shift --metrics",
        "remove it: a request that passes --max-ctx",
        ("--context-shift", ""),
    ),
    (
        "-ngl 999 --split-mode none --main-gpu 0 -c 200000 --spec-default --spec-type draft-mtp --top_p 0.95 "
        "--spec-draft-type-k q4_0 --spec-draft-type-v q4_0 --reasoning-budget 4096 --reasoning-budget-message M",
        "remove it",
        ("--reasoning-budget-message M", ""),
    ),
    (
        "-fa on -ctk bf16 -ctv bf16 -t 1 -tb 16 --backend-sampling --samplers temperature",
        "remove it: the order is penalties, --temp",
        ("--samplers temperature", ""),
    ),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_qwen(tmp_path_factory.mktemp("models") / "tiny.gguf", "qwen35", mtp=True)


def answers(model, line):
    settings = parse(f"{shlex.quote(str(model))} {line} --threads 1", PARKADE_DEVICE="cpu").settings
    with serve_here(**vars(settings)) as server:
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
        return server.http.post("/v1/chat/completions", json=body).is_success


@pytest.mark.slow
@pytest.mark.parametrize("line", STARTING, ids=range(len(STARTING)))
def test_a_published_command_line_starts(model, line):
    assert answers(model, line)


@pytest.mark.slow
@pytest.mark.parametrize(("line", "advice", "change"), REFUSED, ids=range(len(REFUSED)))
def test_a_refused_command_line_starts_once_the_advice_is_followed(model, line, advice, change):
    message = complaint(f"m {line}")
    assert message.startswith(f"{change[0].split()[0]}: ") and advice in message
    assert answers(model, line.replace(*change))


def test_every_flag_in_llama_servers_manual_is_known_and_takes_as_many_values():
    if "LLAMA_CPP_SOURCE" not in os.environ:
        pytest.skip("needs a checkout of llama.cpp in LLAMA_CPP_SOURCE")
    manual = Path(os.environ["LLAMA_CPP_SOURCE"], "tools/server/README.md").read_text()
    rows = re.findall(r"^\| `(-[\w.-]+(?:, -[\w.-]+)*)(.*?)` \|", manual, re.MULTILINE)
    assert len(rows) > 200
    for names, metavar in rows:
        for name in set(names.split(", ")) - {"-h", "--help", "--usage", "--version"}:
            words = ["1"] * (2 if metavar == " START END" else bool(metavar))
            assert [given.name for given in scan_server_arguments([name, *words])] == [name]


def test_no_name_is_in_the_table_twice():
    assert sum(len(entry.names.split()) for entry in TABLE) == len(SPELLINGS)


def test_an_ignored_flag_sets_nothing_and_says_so():
    for name, entry in SPELLINGS.items():
        if isinstance(entry, Ignored):
            configuration = parse(f"m {name} {'' if entry.takes is Takes.NOTHING else 1}")
            assert (configuration.settings, len(configuration.notices)) == (Settings(model="m"), 1), name


def test_advice_names_only_flags_that_work():
    working = {flag.name for flag in FLAGS} | {*HUB_FILE_FLAGS, "--help", "--config"}
    for entry in TABLE:
        text = entry.why if isinstance(entry, Ignored) else entry.instead if isinstance(entry, Lacking) else entry.flag
        assert set(re.findall(r"--[\w-]+", text)) <= working, entry.names


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-ctk bf16 -ctv IQ4_NL", {"cache_type_v": "q8_0"}),
        ("-rea off --reasoning-effort low", {"reasoning": "off", "reasoning_effort": "low"}),
        ("--reasoning true --reasoning-effort default", {"reasoning": "on"}),
        ("-n 4K -s 3407", {"n_predict": 4096, "seed": 3407}),
        ("-n -1 -s -1 --rope-freq-base 0 --yarn-orig-ctx 0 --yarn-beta-fast -1 --rope-freq-scale 0", {}),
        ("--typical 1.0 --dry-multiplier 0.0 --repeat-last-n 64 --top-n-sigma -1", {}),
        ("--rope-freq-scale 0.25", {"rope_scale": 4}),
        ("--spec-type ngram-mod,draft-mtp --draft 8", {"draft": "mtp", "budget": 8}),
        ("--spec-type ngram-mod,ngram-simple", {"draft": "ngram"}),
        ("-md assistant.gguf --spec-type draft-mtp", {"draft": "assistant.gguf"}),
        ("-md small.gguf --spec-type ngram-mod", {"draft": "small.gguf"}),
        ("-lv 2 --log-jsonl", {"log_level": "warning", "log_format": "json"}),
        ("--log-disable -v", {}),
    ],
)
def test_values_are_translated(line, expected):
    assert parse(f"m {line}").settings == Settings(model="m", **expected)


def test_a_substitute_for_a_cache_type_and_an_unread_variable_get_notices():
    variable, cache_type = parse("m -ctk q5_1", LLAMA_ARG_CTX_SIZE="1").notices
    assert variable.startswith("LLAMA_ARG_CTX_SIZE is ignored") and cache_type.startswith("-ctk q5_1 is served as q8_0")


def test_a_file_on_the_hub_joins_its_repository():
    assert parse("--hf-file Q8/t.gguf --hf-repo a/b:Q4_0").settings.model == "hf:a/b:t.gguf"
    assert complaint("m -hff t.gguf").startswith("-hff needs one --hf-repo")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("-ctk f32", "use f16"),
        ("--chat-template llama3", "--chat-template-file"),
        ("--chat-template chatml --chat-template-file f", "remove one"),
        ("--hf-token secret", "set HF_TOKEN"),
        ("--rope-freq-scale -1", "expected a number"),
        ("--gpt-oss-20b-default", "use hf:ggml-org/gpt-oss-20b-GGUF"),
    ],
)
def test_a_refusal_says_what_to_use(line, advice):
    assert advice in (message := complaint(f"m {line}")) and "secret" not in message


@pytest.mark.parametrize(
    "flag",
    [
        *("-fmoe", "-rtr", "-amb", "-mla", "-cnv", "-no-cnv", "-p", "-i", "--prompt", "--color", "--top-a", "--tfs"),
        *("--max-model-len", "--tensor-parallel-size", "--served-model-name", "--max-num-seqs", "--dtype"),
    ],
)
def test_another_programs_flag_gets_no_unrelated_hint(flag):
    assert complaint(f"m {flag}") == f"unknown flag {flag}"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("--ngl", "-ngl"), ("-ctx-size", "--ctx-size"), ("--maxctx", "--max-ctx"), ("--memroy", "--memory")],
)
def test_a_typo_gets_its_hint(typed, meant):
    assert complaint(f"m {typed}").endswith(f"did you mean {meant}?")
