"""What a tool's schema says of one parameter. Calls in XML need it, since they write 12 and "12" alike."""

import json
from collections.abc import Mapping
from itertools import islice
from typing import Any

from engine.chat.json_text import mended

Schema = Mapping[str, Any]

_MAX_VISITS = 256  # References may form a cycle.
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def properties_of(parameters: Schema) -> Schema:
    properties = resolved(parameters, parameters).get("properties")
    return properties if isinstance(properties, Mapping) else {}


def resolved(schema: object, root: Schema) -> Schema:
    """The schema with what its local reference, if it has one, points to."""
    if not isinstance(schema, Mapping):
        return {}
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not reference.startswith("#"):
        return schema
    target: object = root
    for key in reference.split("/")[1:]:
        target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
    return {**target, **_without(schema, "$ref")} if isinstance(target, Mapping) else schema


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """Schemas of which a value must meet one, each with a single type or none."""
    simple, queue = [], [schema]
    for each in islice(queue, _MAX_VISITS):
        match target := resolved(each, root):
            case {"$ref": _} if target is not each:
                queue.append(target)
            case {"anyOf": [*options]} | {"oneOf": [*options]} | {"allOf": [_] as options}:
                shared = _without(target, "anyOf", "oneOf", "allOf")
                queue += ({**shared, **option} for option in options if isinstance(option, Mapping))
            case {"type": [*names]}:
                queue += ({**target, "type": name} for name in names)
            case _:
                simple.append(target)
    return simple


def listed_values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def types_of(schema: object, root: Schema) -> set[str]:
    """The JSON types that it names, with integers as numbers."""
    names = set()
    for each in alternatives(schema, root):
        if isinstance(name := each.get("type"), str):
            names.add("number" if name == "integer" else name)
        else:
            names |= {_TYPE_NAMES.get(type(value), "") for value in listed_values(each) or ()}
    return names


def typed(text: str, types: set[str]) -> str:
    """A parameter's text as JSON. It is a string if it can be nothing else, or the schema wants nothing else of it."""
    value = mended(text)
    if value is not None and ("string" not in types or _type_of(value) in types - {"string"}):
        return value
    return json.dumps(text, ensure_ascii=False)


def _type_of(value: str) -> str:
    by_opening = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
    return by_opening.get(value[0], "number")


def _without(schema: Schema, *keys: str) -> Schema:
    return {key: value for key, value in schema.items() if key not in keys}
