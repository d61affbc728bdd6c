"""Merges the settings from all sources. A flag overrides a `PARKADE_*` variable, which overrides the TOML file."""

import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path
from typing import Any

import msgspec

from api.config.arguments import Flag, Given, Takes, read_values, scan, what_each_takes
from api.config.files import read_text
from api.config.models import SERVER_WIDE, models_of
from api.config.settings import CONFIG, FLAGS, Settings
from api.config.spelling_kinds import Ignored
from api.config.spellings import HUB_FILE_FLAGS, SPELLINGS, translate_all
from api.config.typos import suggestion
from api.errors import UsageError
from engine import DRAFT_WORDS

_KNOWN = what_each_takes([CONFIG, *FLAGS]) | {name: entry.takes for name, entry in SPELLINGS.items()}
_KNOWN |= dict.fromkeys(HUB_FILE_FLAGS, Takes.VALUE)
_KEYS = {name.removeprefix("--").replace("-", "_"): name for name in _KNOWN if name.startswith("--")}
_VARIABLES = {f"PARKADE_{key.upper()}": name for key, name in _KEYS.items()}
_PATHS = {
    "model",
    "draft",
    "prefill_drafter",
    "mmproj",
    "chat_template_file",
    "api_key_file",
    "cache_dir",
    "models_dir",
}
_TABLES = {"chat_template_kwargs"}


@dataclass(frozen=True)
class Configuration:
    """The server's settings, merged from flags, variables and a file, with notices about those that do nothing."""

    settings: Settings  # The server's, and its first model's.
    notices: Sequence[str]  # One line for each setting that was accepted but does nothing.
    others: Sequence[Settings] = ()  # Those of its further models.


def scan_server_arguments(arguments: Sequence[str], own_flags: Sequence[Flag] = ()) -> list[Given]:
    """Pair each flag with its unparsed value, accepting `serve`'s flags as well as the command's `own_flags`.

    A bare word is taken as `--model`. Raises UsageError for an unknown flag or a missing value.
    """
    return list(scan(arguments, _KNOWN | what_each_takes(own_flags), positional="--model"))


def configure(command_line: Sequence[Given], environment: Mapping[str, str]) -> Configuration:
    """Merge the command line, the environment and any `--config` file into settings, in that order of precedence.

    A model's own table in the file overrides them all. Relative paths in the file are taken from its own folder. Raises
    UsageError for a bad setting, or if none names a model.
    """
    notices: list[str] = []
    values = _read(_variables(environment, notices), notices) | _read(command_line, notices)
    tables: list[dict[str, Any]] = []
    from_file: dict[str, Any] = {}
    if name := values.pop(CONFIG.field, None):
        keys = _parse_toml(file := Path(name))
        tables = [_model_table(file, title, table, notices) for title, table in _model_tables(file, keys)]
        from_file = _from_file(file, keys, notices)
    first, *others = (Settings(**_completed(each)) for each in models_of(from_file | values, tables))
    return Configuration(first, notices, others)


def _completed(values: dict[str, Any]) -> dict[str, Any]:
    if "chat_template" in values and "chat_template_file" in values:
        raise UsageError("--chat-template and --chat-template-file are both given; remove one")
    for given, other in permutations(("cache_type_k", "cache_type_v")):
        if values.get(given, "").startswith("kvarn"):  # KVarN cannot be mixed with the other types.
            values.setdefault(other, values[given])
    return values


def _read(givens: Iterable[Given], notices: list[str]) -> dict[str, Any]:
    """Return the settings of one source by field name. Its `model`, if it has any, is a list."""
    ours = translate_all(list(givens), notices)
    models = [read_values([given], FLAGS)["model"] for given in ours if given.name == "--model"]
    return read_values(ours, [CONFIG, *FLAGS]) | ({"model": models} if models else {})


def _from_file(file: Path, keys: Mapping[str, Any], notices: list[str], within: str = "") -> dict[str, Any]:
    """Read the top level of a TOML file, or one model's table, taking relative paths from the file's folder."""

    def resolved(key: str, path: str) -> str:
        is_name = path.startswith("hf:") or (key == "draft" and path in DRAFT_WORDS)
        return path if is_name else str(file.parent / path)

    values = _read(_keys(f"{file}{within}", keys), notices)
    for key in values.keys() & _PATHS:
        values[key] = [resolved(key, each) for each in values[key]] if key == "model" else resolved(key, values[key])
    return values


def _model_tables(file: Path, keys: dict[str, Any]) -> Iterable[tuple[str, dict[str, Any]]]:
    """Remove the `[models.NAME]` tables from a file's keys, and return each with its name."""
    tables = keys.pop("models", {})
    if not isinstance(tables, dict) or not all(isinstance(each, dict) for each in tables.values()):
        raise UsageError(f"{file}: give each model a table of its own, such as [models.coder]")
    return tables.items()


def _model_table(file: Path, title: str, table: dict[str, Any], notices: list[str]) -> dict[str, Any]:
    if dotted := next((key for key, value in table.items() if isinstance(value, dict) and "model" in value), None):
        raise UsageError(f'{file}: a name with a dot needs quotes, as in [models."{title}.{dotted}"]')
    values = _from_file(file, table, notices, f" [models.{title}]")
    if shared := sorted(values.keys() & SERVER_WIDE):
        raise UsageError(f"{file} [models.{title}]: {shared[0]} is for the whole server, so it goes at the top level")
    if len(values.get("model", ())) != 1:
        raise UsageError(f'{file} [models.{title}]: name its one model, as in model = "coder.gguf"')
    return {"alias": title, **values, "model": values["model"][0]}


def _variables(environment: Mapping[str, str], notices: list[str]) -> Iterator[Given]:
    for variable, text in sorted(environment.items()):
        if variable.startswith("LLAMA_ARG_"):
            notices.append(f"{variable} is ignored: give its flag, or the flag's PARKADE_ variable")
        if not variable.startswith("PARKADE_") or not text.strip():
            continue
        if variable in _VARIABLES:
            yield from _unless_switched_off(Given(_VARIABLES[variable], text, variable))
        elif hint := suggestion(variable, _VARIABLES):
            raise UsageError(f"unknown variable {variable}{hint}")
        else:  # The environment is shared: Kubernetes, for one, adds variables named after the service.
            notices.append(f"{variable} is ignored: there is no such setting")


def _keys(file: str, keys: Mapping[str, Any]) -> Iterator[Given]:
    seen: dict[str, str] = {}
    for spelling, value in keys.items():
        key = spelling.strip().lower().replace("-", "_")
        where = f"{file}: key {spelling!r}"
        if isinstance(value, dict) and key not in _TABLES:
            raise UsageError(f"{where} is a table; settings go at the top level or under [models.NAME], as key = value")
        if key not in _KEYS or key == CONFIG.field:
            raise UsageError(f"{where} is unknown{suggestion(key, (each for each in _KEYS if each != CONFIG.field))}")
        if seen.setdefault(key, spelling) != spelling:
            raise UsageError(f"{where} repeats {seen[key]!r}")
        if isinstance(value, list) and key != "model" and not any(flag.repeats for flag in FLAGS if flag.field == key):
            raise UsageError(f"{where} takes one value, not a list")
        given = Given(_KEYS[key], "", where)
        for item in value if isinstance(value, list) else [value]:
            yield from _unless_switched_off(replace(given, text=_as_text(item)))


def _as_text(value: object) -> str:
    """Convert a TOML value to the text that would be typed after the flag."""
    return msgspec.json.encode(value).decode() if isinstance(value, dict) else str(value)


def _unless_switched_off(given: Given) -> Iterator[Given]:
    """Yield the setting unchanged, unless it is a switch (a flag with no value) that is set to false.

    That yields its `--no-` form if there is one with an effect, and otherwise nothing: `webui = false` becomes
    `--no-webui`.
    """
    opposite = given.name.replace("--", "--no-", 1)
    if _KNOWN[given.name] is not Takes.NOTHING or given.text.strip().lower() not in ("0", "false", "no", "off"):
        yield given
    elif opposite in _KNOWN and not isinstance(SPELLINGS.get(opposite), Ignored):
        yield replace(given, name=opposite)


def _parse_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(file, "configuration"))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{file}: not valid TOML: {error}") from None
