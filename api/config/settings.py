"""The server's typed settings, and the table of flags that fills them. A new setting needs an entry in both."""

import math
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar, get_args

import msgspec

from api import ranges
from api.config import values
from api.config.arguments import Flag
from engine import (
    DRAFT_WORDS,
    MAX_TAIL_TOKENS,
    MOST_DRAFT_TOKENS,
    CacheTypeName,
    EngineSettings,
    MemoryLimit,
    Sampling,
    TensorOverride,
)

Value = TypeVar("Value")


@dataclass(frozen=True, kw_only=True)
class Settings(EngineSettings):
    """All of `parkade serve`'s settings: the engine's, and those for HTTP and default sampling."""

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: tuple[str, ...] = field(default=(), repr=False)
    api_key_file: str | None = None
    cors_origin: tuple[str, ...] = ()
    allowed_host: tuple[str, ...] = ()
    max_connections: int = 1024
    no_webui: bool = False
    log_format: Literal["console", "json"] = "console"
    log_level: Literal["trace", "info", "warning", "error"] = "trace"
    offline: bool = False
    drain_timeout: float = 5.0  # Seconds; container runtimes kill after 10.
    send_timeout: float = 60.0
    heartbeat_interval: float = 2.0
    images: Literal["refuse", "omit"] = "refuse"
    temp: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    seed: int | None = None
    n_predict: int | None = None

    def sampling_over(self, of_model: Sampling) -> Sampling:
        """Return the default sampling for requests: the model's own, overridden by any sampling flags."""
        names = ("top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repeat_penalty", "seed")
        given: dict[str, Any] = {"temperature": self.temp} | {name: getattr(self, name) for name in names}
        return replace(of_model, **{name: value for name, value in given.items() if value is not None})


def _memory_limits(text: str) -> tuple[MemoryLimit, ...]:
    limits = []
    for item in re.split(r"(?<!\d),|,(?!\d)", text):  # A comma between digits belongs to the number.
        device, equals, amount = item.rpartition("=")
        limits.append(MemoryLimit(values.size(amount), values.device(device) if equals else None))
    return tuple(limits)


def _context_limit(text: str) -> int | Literal["fit"] | None:
    if text.strip().lower() == "fit":
        return "fit"
    try:
        return values.count(minimum=0)(text) or None
    except ValueError:
        raise ValueError("expected a number of tokens such as 8192 or 128K, or fit") from None


def _gpu_layers(text: str) -> int | None:
    if (word := text.strip().lower()) in ("auto", "-1", "all"):
        return sys.maxsize if word == "all" else None
    try:
        return values.count(minimum=0)(text)
    except ValueError:
        raise ValueError("expected a number of layers, all or auto") from None


def _devices(text: str) -> str:
    devices = [values.device(each) for each in text.split(",")]
    if len(devices) > 1 and not all(device.startswith("cuda:") for device in devices):
        raise ValueError("expected a list of cards such as cuda:0,cuda:1")
    return ",".join(devices)


def _tensor_split(text: str) -> tuple[float, ...]:
    with suppress(ValueError):
        shares = tuple(map(float, re.split("[,/]+", text.strip().rstrip(",/"))))
        if all(0 <= share < math.inf for share in shares):
            return shares
    raise ValueError("expected a share for each card, such as 3,1")


def _tensor_overrides(text: str) -> tuple[TensorOverride, ...]:
    """Parse llama.cpp's `PATTERN=DEVICE,...`. Only a comma after a device ends an item, as a pattern may hold one."""
    *items, rest = re.split(r"=\s*(cpu|cuda:?\d{1,4})\s*(?:,\s*|$)", text.strip(), flags=re.IGNORECASE)
    patterns = items[::2]
    if rest or not items or any(re.search(r"(?<!\(\?)=", pattern) for pattern in patterns):
        raise ValueError("expected PATTERN=CPU or PATTERN=CUDA0, such as exps=CPU")
    for pattern in patterns:
        try:
            if "[[" in pattern:  # Python would read a POSIX class as a set of its letters.
                raise re.error("write a class such as [[:digit:]] as [0-9]")
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"expected a regular expression before = ({error})") from None
    return tuple(map(TensorOverride, patterns, map(values.device, items[1::2])))


def _draft(text: str) -> str:
    return word if (word := text.strip().lower()) in DRAFT_WORDS else values.path(text)


def _request_memory(text: str) -> int:
    if isinstance(nbytes := values.size(text), float) or nbytes < 2**20:
        raise ValueError("expected a size of at least 1MiB, such as 256MiB")
    return nbytes


def _cache_ram(text: str) -> int | float | None:
    """Parse `--cache-ram` to bytes (an int), or to a share (a float) if it is a percentage.

    As in llama-server, a bare number below 2**20 is MiB. Its -1, for no limit, gives None, which selects the default.
    """
    word = text.strip()
    return None if word == "-1" else int(word) * 2**20 if word.isdecimal() and int(word) < 2**20 else values.size(word)


def _cache_disk(text: str) -> int:
    if isinstance(nbytes := values.size(text), float) or nbytes < 2**20:
        raise ValueError("expected a size of at least 1MiB, such as 50GiB")
    return nbytes


def _unless_off(read: Callable[[str], Value], *off: str) -> Callable[[str], Value | None]:
    return lambda text: None if text.strip().lower() in off else read(text)


def _log_level(text: str) -> str:
    word = text.strip().lower()
    return values.one_of("trace", "info", "warning", "error")({"debug": "trace", "warn": "warning"}.get(word, word))


def _reasoning(text: str) -> str:
    word = text.strip().lower()
    synonyms = dict.fromkeys(("true", "1", "enabled"), "on") | dict.fromkeys(("false", "0", "disabled"), "off")
    return values.one_of("on", "off", "auto")(synonyms.get(word, word))


def _chat_template(text: str) -> str:
    if text.strip().lower() == "chatml":
        return "chatml"
    if "{{" not in text and "{%" not in text:
        raise ValueError(
            "expected chatml or Jinja text (remove the flag for the model's own template, or use --chat-template-file)"
        )
    return text


def _json_object(text: str) -> dict[str, object]:
    try:
        return msgspec.json.decode(text, type=dict[str, object])
    except (ValueError, RecursionError):
        raise ValueError('expected a JSON object such as {"enable_thinking": false}') from None


_cache_type = values.one_of(*get_args(CacheTypeName))

CONFIG = Flag("--config", "FILE", values.path, "A TOML file of settings")

# fmt: off
FLAGS = (
    Flag("--model", "MODEL", values.path,
         "The model: a GGUF file, a safetensors folder or `hf:owner/repo[:QUANT]`; `--model` may be left out, "
         "or repeated to serve several"),
    Flag("--models-dir", "PATH", values.path, "A folder whose GGUF files are served too, each under its own name"),
    Flag("--convert-to", "TYPE", values.name, "The weight type to convert a safetensors checkpoint to",
         "Q8_0; F16 for a BERT"),
    Flag("--offline", "", values.switch, "Never ask Hugging Face: use only what is already downloaded"),
    Flag("--pooling", "TYPE", values.one_of("mean", "cls", "last", "rank"),
         "How an embedding model makes one vector of its tokens: `mean`, `cls`, `last`, or `rank` to rerank",
         "the model's own"),

    Flag("--host", "HOST", values.name, "The address to listen on", "127.0.0.1"),
    Flag("--port", "N", values.count(0, 65535), "The port to listen on; 0 picks a free one", "8000"),
    Flag("--api-key", "KEY", values.api_keys, "A key that clients must send; repeat it to accept several",
         repeats=True, secret=True),
    Flag("--api-key-file", "FILE", values.path, "A file of further API keys, one on each line"),
    Flag("--cors-origin", "ORIGIN", values.origins,
         "A web origin whose pages may call the server, or `*` for any; may be repeated", repeats=True),
    Flag("--allowed-host", "NAME", values.host_names,
         "An extra name to accept in the `Host` header, or `*` for any; may be repeated", repeats=True),
    Flag("--no-webui", "", values.switch, "Do not serve the web page at `/`"),
    Flag("--alias", "NAME", values.name, "The (first) model's name in requests and replies", "the model's own"),
    Flag("--log-format", "FORMAT", values.one_of("console", "json"), "The format of the log: `console` or `json`",
         "console"),
    Flag("--log-level", "LEVEL", _log_level,
         "`trace` logs every change of state, and `info` one line for each request; or `warning` or `error`", "trace"),
    Flag("--max-connections", "N", values.count(), "The maximum number of open connections", "1024"),
    Flag("--max-running", "N", values.count(), "The maximum number of answers generated at once", "16"),
    Flag("--max-queue", "N", values.count(0), "The maximum number of requests waiting in the queue", "256"),
    Flag("--request-memory", "SIZE", _request_memory,
         "The limit on host memory for requests' bodies, tokens and unsent output", "40 to 512 MiB"),
    Flag("--queue-timeout", "TIME", values.seconds(0.01),
         "How long a request may wait in the queue before it is refused", "240"),
    Flag("--drain-timeout", "TIME", values.seconds(),
         "How long running answers may take to finish after SIGTERM or Ctrl-C", "5"),
    Flag("--send-timeout", "TIME", values.seconds(0.01),
         "How long a client may take to send a request, or leave its response unread", "60"),
    Flag("--heartbeat-interval", "TIME", values.seconds(0.01),
         "How long a stream may be silent before a heartbeat is sent", "2"),

    Flag("--device", "DEVICE", _devices,
         "Where the model runs: `auto`, `cpu`, `cuda`, `cuda:N`, or several cards such as `cuda:0,cuda:1`", "auto"),
    Flag("--memory", "[DEVICE=]SIZE", _memory_limits,
         "The memory budget: how much the models and caches may use on a device; repeat it for several",
         "what is free, less a margin", repeats=True),
    Flag("--threads", "N", _unless_off(values.count(1, 1024), "-1", "0"),
         "The number of CPU threads that run the model", "one per physical core, except very slow ones"),
    Flag("--max-ctx", "N", _context_limit,
         "The limit on prompt plus answer, in tokens, or `fit` for as many as memory holds", "the model's own"),
    Flag("--ubatch-size", "N", values.count(), "The maximum number of prompt tokens that one step prefills",
         "512, or 2048 if it streams experts"),
    Flag("--cache-type-k", "TYPE", _cache_type,
         "The KV cache's type for keys: `f16`, or the lossy `q8_0`, `q4_0`, `tq3_0` or `kvarn2` to `kvarn8`", "f16"),
    Flag("--cache-type-v", "TYPE", _cache_type,
         "The KV cache's type for values, with the same choices; a KVarN type for keys is also the default", "f16"),
    Flag("--kv-tail-tokens", "N", values.count(0, MAX_TAIL_TOKENS),
         "How many of the latest tokens a quantised KV cache also keeps in f16", "256, or 0 with `q8_0`"),
    Flag("--fa-window", "N", values.count(0), "Lossy: attention sees and keeps the last N positions; 0 sees all", "0"),

    Flag("--rope-scaling", "KIND", values.one_of("none", "linear", "yarn"),
         "How rope is stretched over a longer context: `none`, `linear` or `yarn`", "the model's own, or linear"),
    Flag("--rope-scale", "X", values.within(ranges.RopeScale),
         "The factor of that stretch; with `yarn`, the model's context becomes X times its original one",
         "the model's own"),
    Flag("--rope-freq-base", "X", _unless_off(values.within(ranges.RopeBase), "0", "0.0"), "The base of rope",
         "the model's own"),
    Flag("--yarn-orig-ctx", "N", _unless_off(values.count(), "0"), "The context that the model was trained with",
         "the model's own"),
    Flag("--yarn-beta-fast", "X", _unless_off(values.within(ranges.YarnBeta), "-1", "-1.0"),
         "YaRN leaves alone the frequencies with more turns than this in that context", "the model's, or 32"),
    Flag("--yarn-beta-slow", "X", _unless_off(values.within(ranges.YarnBeta), "-1", "-1.0"),
         "YaRN stretches in full the frequencies with fewer turns than this", "the model's, or 1"),

    Flag("--target-gpu", "N", values.count(0), "The CUDA number of the only card that runs the model"),
    Flag("--main-gpu", "N", values.count(0), "The CUDA number of the card that the model uses first", "0"),
    Flag("--split-mode", "MODE", values.one_of("layer", "none", "row", "tensor", "graph"),
         "`layer` lets the layers spread over several cards, and `none` keeps them on one", "layer"),
    Flag("--tensor-split", "N,...", _tensor_split, "Each card's share of the layers, such as `3,1`",
         "what holds the longest context"),
    Flag("--override-tensor", "REGEX=DEVICE", _tensor_overrides,
         "Put the experts or layers whose tensors match on `CPU` or a card such as `CUDA1`; may be repeated",
         repeats=True),
    Flag("--fit-ctx", "N", values.count(0), "Move weights to other cards or the host until a context this long fits",
         "only if the model does not fit whole"),
    Flag("--n-gpu-layers", "N", _gpu_layers, "How many layers run on cards; 99 or `all` means all of them",
         "as many as fit"),
    Flag("--cpu-moe", "", values.switch, "Keep all routed experts on the host"),
    Flag("--n-cpu-moe", "N", values.count(0), "Keep the routed experts of the first N layers on the host",
         "as few as fit"),
    Flag("--no-op-offload", "", values.switch, "Never stream the host's experts to a card for prefill"),
    Flag("--no-expert-cache", "", values.switch, "Do not cache the host's most used experts in a card's spare memory"),

    Flag("--draft", "DRAFT", _draft,
         "The source of draft tokens: `ngram`, `mtp`, a model named as MODEL is, or `auto`, which is `mtp` if the file "
         "has that block and memory allows, and otherwise `ngram`", "auto"),
    Flag("--no-draft", "", values.switch, "Turn speculative decoding off, and load no draft model"),
    Flag("--no-lookup", "", values.switch, "Draft with the draft model alone, without the n-gram lookup beside it"),
    Flag("--budget", "N", values.count(0, MOST_DRAFT_TOKENS),
         "The maximum draft tokens that a step verifies (not a memory size); 0 is `--no-draft`",
         "15, and 63 for a copy"),
    Flag("--draft-residency", "POLICY", values.one_of("auto", "persistent", "request-scoped"),
         "When a draft model is kept in memory: `auto`, `persistent` or `request-scoped`", "auto"),
    Flag("--draft-device", "DEVICE", values.device,
         "Where a draft model runs; `auto` is beside the target's output head", "auto"),
    Flag("--draft-gpu", "N", values.count(0), "The CUDA number of the card that runs a draft model", "with the target"),
    Flag("--draft-rope-base", "X", values.within(ranges.RopeBase),
         "Override the rope base of a DFlash or DSpark draft", "the file's"),
    Flag("--draft-window", "N", values.count(0), "Override the sliding window of a DFlash or DSpark draft; 0 is none",
         "the file's"),

    Flag("--prefill-drafter", "MODEL", values.path,
         "A small model that compresses long prompts, by choosing the sentences to keep"),
    Flag("--prefill-compression", "MODE", values.one_of("off", "auto", "always"),
         "Lossy: when `--prefill-drafter` compresses a prompt: `off`, `auto` or `always`", "auto"),
    Flag("--prefill-threshold", "N", values.count(0), "With `auto`, compress prompts of more than N tokens", "16384"),
    Flag("--prefill-keep-ratio", "X", values.within(ranges.KeepRatio),
         "The largest share of a long text that compression keeps", "0.05"),
    Flag("--no-prefix-cache", "", values.switch,
         "Turn the prefix cache off, so that every prompt is prefilled in full"),
    Flag("--cache-ram", "SIZE", _cache_ram, "The limit on host memory for the prefix cache", "half the host's budget"),
    Flag("--cache-dir", "PATH", values.path,
         "A folder in which the prefix cache also saves conversations, so that they outlive a restart"),
    Flag("--cache-disk", "SIZE", _cache_disk, "The limit on the size of what `--cache-dir` holds", "16GiB"),
    Flag("--sleep-idle-seconds", "TIME", _unless_off(values.seconds(0.01), "never", "-1", "0"),
         "Release the models' memory after being idle this long", "never"),

    Flag("--chat-template", "TEXT", _chat_template, "The text of a Jinja template for chats, or `chatml`",
         "the model's own"),
    Flag("--chat-template-file", "FILE", values.path, "A Jinja template for chats", "the model's own"),
    Flag("--chat-template-kwargs", "JSON", _json_object, "Variables for the template, as a JSON object"),
    Flag("--reasoning", "MODE", _reasoning,
         "Whether the model reasons, unless a request says: `on`, `off`, or `auto` for as its template has it", "auto"),
    Flag("--reasoning-effort", "LEVEL", _unless_off(values.one_of("minimal", "low", "medium", "high", "xhigh", "max"),
         "default"), "How hard the model reasons, such as `low` or `high`, if its template has levels", "its own"),
    Flag("--reasoning-budget", "N", _unless_off(values.count(0), "-1"),
         "The maximum number of reasoning tokens; 0 turns reasoning off", "no limit"),
    Flag("--raw-reasoning", "", values.switch, "Leave reasoning in the text, with its tags"),
    Flag("--mmproj", "MODEL", values.path, "The image encoder: an `mmproj` GGUF file, a checkpoint or an `hf:` name",
         "the one in the model's checkpoint or repository"),
    Flag("--no-mmproj", "", values.switch, "Load no image encoder"),
    Flag("--image-min-tokens", "N", values.count(1), "Enlarge an image to at least N tokens (Qwen)", "64"),
    Flag("--image-max-tokens", "N", values.count(1), "Shrink an image to at most N tokens", "the encoder's"),
    Flag("--images", "POLICY", values.one_of("refuse", "omit"),
         "What to do with an image in the latest message that cannot be read: `refuse` the request, or `omit` it",
         "refuse"),

    Flag("--temp", "X", values.within(ranges.Temperature), "Sampling temperature; 0 is greedy", "the model's, or 1"),
    Flag("--top-k", "N", values.within(ranges.TopK), "Keep the N likeliest tokens; 0 keeps all", "the model's, or 0"),
    Flag("--top-p", "X", values.within(ranges.Probability),
         "Keep the likeliest tokens whose probabilities add up to X", "the model's, or 1"),
    Flag("--min-p", "X", values.within(ranges.Probability), "Keep tokens at least X times as likely as the best",
         "the model's, or 0"),
    Flag("--presence-penalty", "X", values.within(ranges.Penalty),
         "Subtracted from the logit of each token that is already in the answer", "0"),
    Flag("--frequency-penalty", "X", values.within(ranges.Penalty),
         "Subtracted from a token's logit once for each time that it is in the answer", "0"),
    Flag("--repeat-penalty", "X", values.within(ranges.RepeatPenalty),
         "Makes any of the last 64 tokens less likely to be repeated; 1 is off", "the model's, or 1"),
    Flag("--seed", "N", _unless_off(values.count(0, 2**63 - 1), "-1", "4294967295"),
         "The seed for requests that give none", "a fresh one for each"),
    Flag("--n-predict", "N", _unless_off(values.count(), "-1", "-2"), "The output limit for requests that give none",
         "no limit"),
)
# fmt: on
