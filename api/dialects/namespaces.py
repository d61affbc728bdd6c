"""The tools of `/v1/responses`, which may come in namespaces, as the flat list that templates know."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated

from msgspec import Meta

from api.dialects.base import Json
from api.dialects.conversation import Function
from api.dialects.limits import MAX_TOOLS
from engine import Tool


class Member(Function):
    type: str | None = None


class ResponsesTool(Member):
    tools: Annotated[list[Member], Meta(max_length=MAX_TOOLS)] | None = None


class Toolbox:
    """A function is offered under its own name, or as `namespace__name` where another has the same."""

    def __init__(self, given: Sequence[ResponsesTool], omitted: Counter[str]) -> None:
        functions = list(_functions(given, omitted))
        uses = Counter(tool.name for _, tool in functions)
        self.tools: list[Tool] = []
        self._origins: dict[str, tuple[str, str]] = {}
        for namespace, tool in functions:
            name = f"{namespace}__{tool.name}" if namespace and uses[tool.name] > 1 else tool.name
            self.tools.append(replace(tool, name=name))
            if namespace:
                self._origins[name] = (namespace, tool.name)

    def offered_name(self, namespace: str | None, name: str) -> str:
        qualified = f"{namespace}__{name}"
        return qualified if qualified in self._origins else name

    def address(self, offered_name: str) -> Json:
        """How the client knows the function that the model called."""
        if origin := self._origins.get(offered_name):
            return {"namespace": origin[0], "name": origin[1]}
        return {"name": offered_name}


def _functions(given: Sequence[ResponsesTool], omitted: Counter[str]) -> Iterator[tuple[str | None, Tool]]:
    for index, entry in enumerate(given):
        if entry.type == "namespace":
            namespace = entry.name
            members = {f"tools[{index}].tools[{at}]": member for at, member in enumerate(entry.tools or ())}
        else:
            namespace, members = None, {f"tools[{index}]": entry}
        for field, member in members.items():
            if member.type in (None, "function"):
                yield namespace, member.as_tool(field)
            else:  # Hosted by OpenAI, or written in free form.
                omitted["tools"] += 1
