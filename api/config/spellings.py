"""Maps the flags of two other inference servers, llama-server and Lucebox, to Parkade's own.

Every flag of `llama-server --help` is either one of ours or in the table here. A flag is ignored only where that cannot
change an answer, and the user is then told so.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from api import ranges
from api.config import values
from api.config.arguments import Given, Takes
from api.config.spelling_kinds import Alias, Ignored, Lacking
from api.errors import UsageError

_SWITCH = Takes.NOTHING
_SPEC_TYPES = {"none": ("--no-draft", ""), "mtp": ("--draft", "mtp"), "draft-mtp": ("--draft", "mtp")}
_NGRAM_TYPES = ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache")
_LOADING = "Parkade decides how weights are loaded"
_ALWAYS = "Parkade always works this way"
_SELF_CONTAINED = "Parkade is a single long-running process"
_FITTED = "every step is fitted to --memory"
_IDLE_CACHE = "the prefix cache takes whatever memory is idle"
_WHOLE_DRAFT = "a draft is all on one device, which --draft-device names"
_NO_TOOLS = "the page calls no tools"
_NO_URLS = "the server opens no file or URL that a request names"
_OUR_SAMPLERS = "use --temp, --top-k, --top-p and --min-p"
_PENALTIES = "use --presence-penalty or --repeat-penalty"
_DOWNLOAD = "download the GGUF file and name it, or use hf:owner/repo:QUANT"

# For each of llama.cpp's other cache types, the nearest of ours that is no less exact.
_CACHE_TYPES = {"bf16": "f16"} | dict.fromkeys(("f8_e4m3", "q5_1", "q5_0", "q4_1", "iq4_nl"), "q8_0")

# What llama-server's presets load. They also set its port and batch sizes, so they are not translated.
_PRESETS = {
    "--embd-gemma-default": "embeddinggemma-300M-qat-q4_0-GGUF",
    "--fim-qwen-1.5b-default": "Qwen2.5-Coder-1.5B-Q8_0-GGUF",
    "--fim-qwen-3b-default": "Qwen2.5-Coder-3B-Q8_0-GGUF",
    "--fim-qwen-7b-default": "Qwen2.5-Coder-7B-Q8_0-GGUF",
    "--fim-qwen-7b-spec": "Qwen2.5-Coder-7B-Q8_0-GGUF --draft hf:ggml-org/Qwen2.5-Coder-0.5B-Q8_0-GGUF",
    "--fim-qwen-14b-spec": "Qwen2.5-Coder-14B-Q8_0-GGUF --draft hf:ggml-org/Qwen2.5-Coder-0.5B-Q8_0-GGUF",
    "--fim-qwen-30b-default": "Qwen3-Coder-30B-A3B-Instruct-Q8_0-GGUF",
    "--gpt-oss-20b-default": "gpt-oss-20b-GGUF",
    "--gpt-oss-120b-default": "gpt-oss-120b-GGUF",
    "--vision-gemma-4b-default": "gemma-3-4b-it-qat-GGUF",
    "--vision-gemma-12b-default": "gemma-3-12b-it-qat-GGUF",
}


def _log_level(verbosity: str) -> str:
    return ("error", "error", "warning", "info", "trace")[min(values.count(0)(verbosity), 4)]


def _reciprocal(text: str) -> str:
    return repr(1 / values.within(ranges.RopeScale)(text))


def _per_request(names: str, feature: str, field: str, takes: Takes = Takes.VALUE) -> Lacking:
    return Lacking(names, f"server-wide {feature}", f"send {field} in each request", takes=takes)


# fmt: off
TABLE: tuple[Alias | Ignored | Lacking, ...] = (
    Alias("-m --target", "--model"),
    Alias("-hf -hfr --hf-repo", "--model", prefix="hf:"),
    Alias("-a", "--alias"),
    Alias("--cors-origins", "--cors-origin"),
    Alias("--no-ui", "--no-webui", takes=_SWITCH),
    Alias("--sse-ping-interval", "--heartbeat-interval", automatic=("-1",)),
    Alias("-v --verbose --log-verbose", "--log-level", takes=_SWITCH, convert=lambda _: "trace"),
    Alias("-lv --verbosity --log-verbosity", "--log-level", convert=_log_level),
    Alias("--log-disable", "--log-level", takes=_SWITCH, convert=lambda _: "error"),
    Alias("--log-jsonl", "--log-format", takes=_SWITCH, convert=lambda _: "json"),
    Alias("--no-log-jsonl", "--log-format", takes=_SWITCH, convert=lambda _: "console"),
    Alias("-c --ctx-size --kv-unified-per-slot", "--max-ctx"),
    Alias("-t", "--threads"),
    Alias("-ub", "--ubatch-size"),
    Alias("-ctk", "--cache-type-k"),
    Alias("-ctv", "--cache-type-v"),
    Alias("--rope-freq-scale", "--rope-scale", automatic=("0", "0.0"), convert=_reciprocal),
    Alias("-np --parallel", "--max-running", automatic=("-1",)),
    Alias("-dev", "--device"),
    Alias("-mg", "--main-gpu"),
    Alias("-sm", "--split-mode"),
    Alias("-ts", "--tensor-split"),
    Alias("-ot", "--override-tensor"),
    Alias("-fitc", "--fit-ctx"),
    Alias("-ngl --gpu-layers", "--n-gpu-layers"),
    Alias("-cmoe", "--cpu-moe", takes=_SWITCH),
    Alias("-ncmoe", "--n-cpu-moe"),
    Alias("-md --model-draft --spec-draft-model", "--draft"),
    Alias("-hfd -hfrd --hf-repo-draft --spec-draft-hf", "--draft", prefix="hf:"),
    Alias("--spec-draft-n-max --draft-max --draft-n --ddtree-budget", "--budget"),
    Alias("-devd --spec-draft-device --device-draft", "--draft-device"),
    Alias("-mm", "--mmproj"),
    Alias("--no-mmproj-auto", "--no-mmproj", takes=_SWITCH),
    Alias("-cram", "--cache-ram"),
    Alias("--no-cache-prompt", "--no-prefix-cache", takes=_SWITCH),
    Alias("-rea", "--reasoning"),
    Alias("-n --predict", "--n-predict"),
    Alias("-s", "--seed"),
    Alias("--temperature", "--temp"),
    Alias("--repetition-penalty", "--repeat-penalty"),

    Ignored("-b --batch-size --spec-draft-n-ubatch", "--ubatch-size bounds a step"),
    Ignored("-tb --threads-batch --threads-http -td --threads-draft --spec-draft-threads -tbd --threads-batch-draft "
            "--spec-draft-threads-batch", "--threads sets the only thread pool"),
    Ignored("-C --cpu-mask -Cr --cpu-range --cpu-strict -Cb --cpu-mask-batch -Crb --cpu-range-batch --cpu-strict-batch "
            "-Cd --cpu-mask-draft --spec-draft-cpu-mask -Crd --cpu-range-draft --spec-draft-cpu-range "
            "--cpu-strict-draft --spec-draft-cpu-strict -Cbd --cpu-mask-batch-draft --spec-draft-cpu-mask-batch "
            "--cpu-strict-batch-draft --spec-draft-cpu-strict-batch", "to choose cores, start Parkade with taskset"),
    Ignored("--prio --prio-batch --prio-draft --spec-draft-prio --prio-batch-draft --spec-draft-prio-batch",
            "to set a priority, start Parkade with nice"),
    Ignored("--poll --poll-batch --poll-draft --spec-draft-poll --poll-batch-draft --spec-draft-poll-batch",
            "Parkade decides how threads wait"),
    Ignored("-fa --flash-attn", "attention never builds the whole score matrix", Takes.ON_OR_OFF),
    Ignored("-fit --fit", _FITTED, Takes.ON_OR_OFF),
    Ignored("-fitt --fit-target", _FITTED),
    Ignored("--jinja -cb --cont-batching -kvu --kv-unified --no-context-shift --cache-prompt -kvo --kv-offload "
            "--prefill-assistant --no-skip-chat-parsing", _ALWAYS, _SWITCH),
    Ignored("--keep", "the context is never shifted, so every token is kept"),
    Ignored("-nocb --no-cont-batching", "batching changes no token; --max-running 1 turns it off", _SWITCH),
    Ignored("-no-kvu --no-kv-unified --swa-full", "the KV cache is paged, and grows as it is needed", _SWITCH),
    Ignored("-dt --defrag-thold", "the KV cache is compacted when it is needed"),
    Ignored("-nkvo --no-kv-offload", "a layer's KV stays with it; --fit-ctx makes room for a context", _SWITCH),
    Ignored("--op-offload", "the host's experts are streamed to a card by default", _SWITCH),
    Ignored("--moe-cache-mib --moe-cache-cpu-share", "--n-cpu-moe or --memory decides which experts are on a card"),
    Ignored("--mmap --no-mmap --mlock --warmup --no-warmup --repack -nr --no-repack --no-host "
            "--check-tensors -dio --direct-io -ndio --no-direct-io", _LOADING, _SWITCH),
    Ignored("--mmproj-auto", "a checkpoint's or repository's own image encoder is used by default", _SWITCH),
    Ignored("--mmproj-offload --no-mmproj-offload", "the image encoder is parked when it is in the way", _SWITCH),
    Ignored("--numa -lm --load-mode -lzm --lazy-mode", _LOADING),
    Ignored("--bin", _SELF_CONTAINED),
    Ignored("--daemon --reuse-port", _SELF_CONTAINED, _SWITCH),
    Ignored("-to --timeout", "--send-timeout and --queue-timeout bound a request's waits"),
    Ignored("--cors-methods --cors-headers", "--cors-origin alone decides which pages may call"),
    Ignored("--cors-credentials --no-cors-credentials", "--cors-origin alone decides which pages may call", _SWITCH),
    Ignored("--tags", "--alias is a model's only label"),
    Ignored("--webui --ui", "the page is served unless --no-webui is given", _SWITCH),
    Ignored("--path --ui-config --webui-config --ui-config-file --webui-config-file", "Parkade serves its own page"),
    Ignored("--webui-mcp-proxy --ui-mcp-proxy --no-webui-mcp-proxy --no-ui-mcp-proxy --ui-mcp-proxy-allow-private-urls "
            "-ag --agent -no-ag --no-agent --allow-unauthenticated-tools", _NO_TOOLS, _SWITCH),
    Ignored("--tools --tools-runtime --mcp-servers-config --mcp-servers-json", _NO_TOOLS),
    Ignored("--media-path", _NO_URLS),
    Ignored("--media-allow-private-urls", _NO_URLS, _SWITCH),
    Ignored("--metrics --perf --no-perf", "/metrics and each reply's timings are always on", _SWITCH),
    Ignored("--slots --no-slots", "/status has the server's state", _SWITCH),
    Ignored("--props", "settings do not change after start-up", _SWITCH),
    Ignored("--log-file", "the log goes to standard error; redirect it with 2> FILE"),
    Ignored("--log-colors", "--log-format sets the log's form", Takes.ON_OR_OFF),
    Ignored("--log-prefix --no-log-prefix --log-timestamps --no-log-timestamps", "--log-format sets the log's form",
            _SWITCH),
    Ignored("--log-prompts-dir", "prompts are never logged"),
    Ignored("-e --escape --no-escape", "no flag takes a prompt", _SWITCH),
    Ignored("--models-max --models-memory-margin", "--memory decides how many models stay resident"),
    Ignored("--models-autoload --no-models-autoload", "a model is loaded whenever a request names it", _SWITCH),
    Ignored("--spec-type", "the kind of a draft is read from its file",
            unless=_SPEC_TYPES),
    Ignored("--spec-default", "speculation is on by default", _SWITCH),
    Ignored("--spec-draft-n-min --spec-draft-p-min --spec-draft-p-split --draft-min --draft-n-min --draft-p-min "
            "--draft-p-split", "Parkade measures which width is fastest"),
    Ignored("--spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-mod-n-match --spec-ngram-simple-size-n "
            "--spec-ngram-simple-size-m --spec-ngram-simple-min-hits --spec-ngram-map-k-size-n "
            "--spec-ngram-map-k-size-m --spec-ngram-map-k-min-hits --spec-ngram-map-k4v-size-n "
            "--spec-ngram-map-k4v-size-m --spec-ngram-map-k4v-min-hits --spec-ngram-size-n --spec-ngram-size-m "
            "--spec-ngram-min-hits -lcs --lookup-cache-static -lcd --lookup-cache-dynamic",
            "--budget is the only setting of n-gram drafts"),
    Ignored("-ngld --spec-draft-ngl --gpu-layers-draft --n-gpu-layers-draft", _WHOLE_DRAFT,
            unless={"0": ("--draft-device", "cpu")}),
    Ignored("-otd --override-tensor-draft --spec-draft-override-tensor -ncmoed --n-cpu-moe-draft "
            "--spec-draft-n-cpu-moe --spec-draft-ncmoe", _WHOLE_DRAFT),
    Ignored("-cmoed --cpu-moe-draft --spec-draft-cpu-moe", _WHOLE_DRAFT, _SWITCH),
    Ignored("-ctkd --cache-type-k-draft --spec-draft-type-k -ctvd --cache-type-v-draft --spec-draft-type-v -cd "
            "--ctx-size-draft", "a draft's cache follows the target's, and changes no token"),
    Ignored("--spec-draft-sampling", "a draft token is accepted only if the target picks it"),
    Ignored("-bs --backend-sampling --spec-draft-backend-sampling --no-spec-draft-backend-sampling",
            "Parkade decides where tokens are sampled", _SWITCH),
    Ignored("-mmdev --mmproj-device --mtmd-batch-max-tokens", "Parkade decides where and how images are encoded"),
    Ignored("--draft-feature-mirror", "a draft keeps no features", _SWITCH),
    Ignored("--cache-reuse -ctxcp --ctx-checkpoints --swa-checkpoints -cms --checkpoint-min-step -sps "
            "--slot-prompt-similarity", _IDLE_CACHE),
    Ignored("--cache-idle-slots --no-cache-idle-slots", _IDLE_CACHE, _SWITCH),
    Ignored("--slot-save-path", "--cache-dir saves conversations, with no request"),
    Ignored("--reasoning-format", "reasoning has a field of its own", unless={"none": ("--raw-reasoning", "")}),
    Ignored("--xtc-threshold --dry-base --dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker "
            "--adaptive-decay --dynatemp-exp --mirostat-lr --mirostat-ent", "it only tunes a sampler that is off"),
    Ignored("--embedding --embeddings --rerank --reranking", "the model, or --pooling, decides the routes", _SWITCH),
    Ignored("--lora-init-without-apply", "no adapter is loaded", _SWITCH),

    Lacking("--context-shift", "context shifting", "remove it: a request that passes --max-ctx gets a 400",
            takes=_SWITCH),
    Lacking("--yarn-ext-factor", "partial YaRN", "use --rope-scaling yarn, or linear for 0", off=(-1,)),
    Lacking("--yarn-attn-factor", "override of YaRN's magnitude", "remove it: --rope-scale sets that", off=(-1, 1)),
    Lacking("--override-kv", "overrides of metadata",
            "use --max-ctx or --rope-scaling, or change the file with gguf-set-metadata"),
    Lacking("-ncffn --n-cpu-ffn", "placement of half a layer", "use --n-gpu-layers, or leave it to --memory", off=(0,)),
    Lacking("--rpc", "remote devices", "use this machine's cards, with --device"),
    Lacking("--list-devices", "list of devices", "use nvidia-smi -L", takes=_SWITCH),
    Lacking("-cl --cache-list", "such flag", "use parkade list", takes=_SWITCH),
    Lacking("--completion-bash", "shell completion", "use parkade serve --help", takes=_SWITCH),
    Lacking("-mu --model-url -mmu --mmproj-url -dr --docker-repo", "downloads but from Hugging Face", _DOWNLOAD),
    Lacking("-hft --hf-token", "flag for the hub's token", "set HF_TOKEN"),
    Lacking("--shard --ple", "parts in other folders", "link all parts into one folder, and name the first"),
    Lacking("--video-fps --video-timestamp-interval --video-ffmpeg-dir", "video input"),
    Lacking("--tts-lang --tts-voice", "audio output"),
    Lacking("--lora --lora-scaled", "LoRA adapters", "merge the adapter into the model with llama-export-lora"),
    Lacking("--control-vector --control-vector-scaled", "control vectors"),
    Lacking("--control-vector-layer-range", "control vectors", takes=Takes.TWO_VALUES),
    Lacking("--samplers --sampler-seq --sampling-seq", "choice of the samplers' order",
            "remove it: the order is penalties, --temp, --top-k, --top-p, --min-p"),
    Lacking("--top-nsigma --top-n-sigma", "top-n-sigma sampling", _OUR_SAMPLERS, off=(-1, 0)),
    Lacking("--typical --typical-p", "typical sampling", _OUR_SAMPLERS, off=(1,)),
    Lacking("--xtc-probability", "XTC sampling", _OUR_SAMPLERS, off=(0,)),
    Lacking("--adaptive-target", "adaptive-p sampling", _OUR_SAMPLERS, off=(-1,)),
    Lacking("--dynatemp-range", "dynamic temperature", "use --temp", off=(0,)),
    Lacking("--mirostat", "Mirostat sampling", _OUR_SAMPLERS, off=(0,)),
    Lacking("--dry-multiplier", "DRY sampling", _PENALTIES, off=(0,)),
    Lacking("--repeat-last-n", "window for --repeat-penalty but 64", "remove it, or for 0 use --repeat-penalty 1",
            off=(64,)),
    Lacking("--embd-normalize", "server-wide norm but the model's", "send embd_normalize in each request", off=(2,)),
    Lacking("--attention", "switch for causal attention", "remove it: the architecture decides"),
    _per_request("--ignore-eos", "ignoring of the end token", "ignore_eos", _SWITCH),
    _per_request("-l --logit-bias", "bias", "logit_bias"),
    _per_request("--grammar --grammar-file", "grammar", "grammar"),
    _per_request("-j --json-schema -jf --json-schema-file", "schema", "json_schema"),
    _per_request("-r --reverse-prompt", "stop string", "stop"),
    _per_request("--no-prefill-assistant", "switch for prefill", "continue_final_message: false", _SWITCH),
    Lacking("-sp --special", "switch for special tokens in answers", takes=_SWITCH),
    Lacking("--spm-infill", "switch for the order of an infill prompt", "write the prompt for /v1/completions",
            takes=_SWITCH),
    Lacking("--no-jinja", "chat formats without Jinja", "remove it, to use the model's own template", takes=_SWITCH),
    Lacking("--skip-chat-parsing", "switch that leaves calls in the text", "use --raw-reasoning for reasoning",
            takes=_SWITCH),
    Lacking("--reasoning-budget-message", "message for a spent budget", "remove it: the reasoning is simply closed"),
    Lacking("--reasoning-preserve", "such switch", """use --chat-template-kwargs '{"preserve_thinking": true}'""",
            takes=_SWITCH),
    Lacking("--no-reasoning-preserve", "such switch", """use --chat-template-kwargs '{"preserve_thinking": false}'""",
            takes=_SWITCH),
    Lacking("--spec-synth-len --spec-synth-rates", "made-up acceptance of drafts", "use parkade bench"),
    Lacking("--ssl-key-file --ssl-cert-file", "TLS", "put a reverse proxy in front, and name it with --allowed-host"),
    Lacking("--models-preset", "INI presets", "give each model a [models.NAME] table in the --config file"),
    Lacking("--api-prefix", "prefix for routes", "have a reverse proxy strip it"),
    Lacking("--connect", "tunnel", "use --host 0.0.0.0 with --api-key", takes=_SWITCH),
    Lacking("--connect-code", "tunnel", "use --host 0.0.0.0 with --api-key"),
    *(Lacking(name, "presets", f"use hf:ggml-org/{model}", takes=_SWITCH) for name, model in _PRESETS.items()),
)
# fmt: on

SPELLINGS = {name: entry for entry in TABLE for name in entry.names.split()}
HUB_FILE_FLAGS = ("-hff", "--hf-file")  # These change another flag's value, so they are not in the table.


def translate_all(givens: Sequence[Given], notices: list[str]) -> list[Given]:
    """Translate other servers' flags and values to ours, and drop those that set nothing.

    Our own flags pass unchanged. An ignored flag adds a line to `notices`, and an unsupported one raises UsageError.
    """
    ours: list[Given] = []
    kinds: list[Given] = []  # They go first, so that a draft's file wins: Gemma 4's assistant comes with `draft-mtp`.
    for given in givens:
        entry, is_type = SPELLINGS.get(given.name), given.name == "--spec-type"
        if is_type and all(each.strip() in _NGRAM_TYPES for each in given.text.lower().split(",")):
            kinds.append(Given("--draft", "ngram", given.where))
        elif translated := entry.translate(given, notices) if entry else given:
            (kinds if is_type else ours).append(_with_our_value(translated, notices))
    return _with_hub_file([*kinds, *ours])


def _with_our_value(given: Given, notices: list[str]) -> Given:
    """Translate a value that only llama-server takes, for a flag that both servers have."""
    value = given.text.strip().lower()
    if given.name == given.where == "--draft" and value.isdecimal():  # Older versions took a count here.
        return replace(given, name="--budget")
    if given.name in ("--cache-type-k", "--cache-type-v"):
        if value == "f32":
            raise UsageError(f"{given.where}: this version has no f32 cache; use f16, which is the most exact")
        if ours := _CACHE_TYPES.get(value):
            smaller = "; kvarn4, for both keys and values, is smaller" if ours == "q8_0" else ""
            notices.append(
                f"{given.where} {value} is served as {ours}, the nearest type that is no less exact{smaller}"
            )
            return replace(given, text=ours)
    return given


def _with_hub_file(givens: list[Given]) -> list[Given]:
    """Join any `--hf-file` to the repository's name, as `hf:owner/repo:FILE`."""
    others = [given for given in givens if given.name not in HUB_FILE_FLAGS]
    for file in (given for given in givens if given.name in HUB_FILE_FLAGS):
        places = [place for place, each in enumerate(others) if each.name == "--model" and each.text.startswith("hf:")]
        if len(places) != 1:
            raise UsageError(f"{file.where} needs one --hf-repo beside it; or write hf:owner/repo:FILE")
        model = others[places[0]]
        repository = model.text.split(":")[1]
        others[places[0]] = replace(model, text=f"hf:{repository}:{PurePosixPath(file.text.strip()).name}")
    return others
