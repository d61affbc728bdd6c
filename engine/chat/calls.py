"""Reading one tool call, in any form. Its name is given out once it is certain, and its arguments as they come."""

import json
import re
from collections.abc import Callable

from engine.chat.form import CALL, END_CALL, END_FUNCTION, END_PARAMETER, FUNCTION, PARAMETER, AnswerForm, CallForm
from engine.chat.json_text import copy_value, escaped, mended, read_value
from engine.chat.parameters import Schema, properties_of, typed, types_of
from engine.chat.scanner import Malformed, Reading, Scanner, Sink
from engine.text.tokenizer import well_formed

_NAME = re.compile(r"[^<>\n]*")
_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("name", "type", "id")
_SEPARATORS = re.compile(r"[\s;,]*")


class CallReader:
    """Raises Malformed. If that is after `begin`, the arguments are left unfinished, so that no client acts on them."""

    def __init__(self, scanner: Scanner, form: AnswerForm, begin: Callable[[str], object], arguments: Sink) -> None:
        self._scanner, self._form, self._begin, self._arguments = scanner, form, begin, arguments

    def read(self) -> Reading[None]:
        scanner = self._scanner
        is_tagged = yield from scanner.take(CALL)
        yield from scanner.space()
        if (yield from scanner.take(FUNCTION)):
            yield from self._xml(is_tagged)
        else:
            yield from self._json(is_tagged)
        if self._form.calls is CallForm.BARE_JSON:
            yield from scanner.span(_SEPARATORS)
        else:
            yield from self._skip(END_CALL)

    def _json(self, is_tagged: bool) -> Reading[None]:
        scanner, members = self._scanner, dict[str, str]()
        yield from scanner.expect("{")
        while True:
            yield from scanner.space()
            key = yield from self._string()
            if key not in (*_ARGUMENT_KEYS, *_OTHER_KEYS):
                raise Malformed
            yield from scanner.space()
            yield from scanner.expect(":")
            yield from scanner.space()
            if key == "name":
                members[key] = self._checked((yield from self._string()), is_tagged)
            elif key in _ARGUMENT_KEYS and "name" in members and (yield from scanner.sees("{")):
                self._begin(members["name"])
                yield from copy_value(scanner, self._arguments)
                yield from self._skip("}")
                return
            else:
                members["arguments" if key in _ARGUMENT_KEYS else key] = yield from read_value(scanner)
            yield from scanner.space()
            if not (yield from scanner.take(",")):
                break
        yield from scanner.expect("}")
        self._give_whole(members.get("name"), members.get("arguments", "{}" if is_tagged else ""))

    def _give_whole(self, name: str | None, arguments: str) -> None:
        """For arguments that came before the name, inside a string, or not at all."""
        if arguments.startswith('"'):
            arguments = mended(_unquoted(arguments)) or ""
        if name is None or not arguments.startswith("{"):
            raise Malformed
        self._begin(name)
        self._arguments(arguments)

    def _xml(self, is_tagged: bool) -> Reading[None]:
        scanner = self._scanner
        name = self._checked((yield from self._xml_name()), is_tagged)
        schema: Schema = tool.parameters if (tool := self._form.tools.get(name)) else {}
        yield from scanner.space()
        if not (yield from scanner.sees(PARAMETER, END_FUNCTION, END_CALL)):
            raise Malformed
        self._begin(name)
        self._arguments("{")
        separator = ""
        while (yield from scanner.take(PARAMETER)):
            key = yield from self._xml_name()
            self._arguments(f'{separator}"{escaped(key)}": ')
            yield from self._xml_value(types_of(properties_of(schema).get(key), schema))
            separator = ", "
        if not (yield from scanner.sees(END_CALL)):
            yield from scanner.expect(END_FUNCTION)
        self._arguments("}")

    def _xml_name(self) -> Reading[str]:
        name = yield from self._scanner.span(_NAME)
        yield from self._scanner.expect(">")
        return name.strip()

    def _xml_value(self, types: set[str]) -> Reading[None]:
        if types == {"string"}:
            self._arguments('"')
            yield from self._xml_text(lambda text: self._arguments(escaped(text)))
            self._arguments('"')
        else:
            pieces: list[str] = []
            yield from self._xml_text(pieces.append)
            self._arguments(typed("".join(pieces), types))

    def _xml_text(self, sink: Sink) -> Reading[None]:
        """Nothing is escaped in it, so a closing tag counts only where the call goes on after it."""
        scanner = self._scanner
        yield from scanner.take("\n")
        while tag := (yield from scanner.until((f"\n{END_PARAMETER}", END_PARAMETER), sink)):
            scanner.at += len(tag)
            space = yield from scanner.space()
            if (yield from scanner.sees(PARAMETER, END_FUNCTION, END_CALL)) or scanner.ran_out:
                return
            scanner.at -= len(space)
            sink(tag)
        raise Malformed

    def _string(self) -> Reading[str]:
        if not (yield from self._scanner.sees('"')):
            raise Malformed
        return _unquoted((yield from read_value(self._scanner)))

    def _checked(self, name: str, is_tagged: bool) -> str:
        """A tagged call of an unknown tool is still a call: the client's complaint is how the model finds out."""
        if name in self._form.tools or (is_tagged and name and name.isprintable()):
            return name
        raise Malformed

    def _skip(self, closer: str) -> Reading[None]:
        """Once the arguments are whole, nothing hangs on what closes them: it may be missing, or cut short."""
        start = self._scanner.at
        yield from self._scanner.space()
        if not (yield from self._scanner.take(closer)):
            self._scanner.at = len(self._scanner.text) if self._scanner.ran_out else start


def _unquoted(string: str) -> str:
    return well_formed(json.loads(string))
