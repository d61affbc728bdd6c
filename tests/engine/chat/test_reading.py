"""From an answer's tokens to its thoughts, text and calls."""

import json
from dataclasses import replace

import pytest
from gguf import TokenType
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import Delta, Finish, Logprob, Request, Tool
from engine.chat.answer import Answer
from engine.chat.parts import CallEnd
from engine.chat.reader import Reader
from engine.protocol.form import TAGS, AnswerForm, CallForm
from engine.text import Tokenizer
from tests.engine.chat.answers import gathered
from tests.engine.chat.scripted import SYNTAXES, written
from tests.engine.text.vocabularies import USER_DEFINED, byte_level_file

PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "b": {"type": "boolean"},
    "o": {"type": "object"},
    "maybe": {"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]},
    "level": {"enum": ["1", "2"]},
    "loop": {"$ref": "#/properties/loop"},
}
TOOLS = {"f": Tool("f", parameters={"properties": PROPERTIES, "$defs": {"word": {"type": "string"}}})}
TAGGED = AnswerForm(reasons=True, tools=TOOLS)
XML = AnswerForm(reasons=True, tools=TOOLS, calls=CallForm.XML)
BARE = AnswerForm(tools=TOOLS, calls=CallForm.BARE_JSON)
OPENED = replace(XML, starts_in_thought=True)
STOP, LENGTH, CALLED = (("finish", reason) for reason in ("stop", "length", "tool_calls"))


def call(arguments, name="f"):
    return [("call", name), ("arguments", arguments)]


def events_of(tokenizer, form, tokens, is_cut=False, stop=()):
    answer, events = Answer(Request(id="test", prompts=[], form=form, stop=stop), tokenizer, 0), []
    for token in tokens:
        events += answer.push(token)
    return events + answer.end(is_cut=is_cut)


@pytest.fixture(scope="module")
def read(tokenizer, file, tmp_path_factory):
    """Reads a text with its tags as plain bytes, as user-defined tokens and as control tokens, which must agree."""
    kinds = file.integers("tokenizer.ggml.token_type").tolist()
    kinds[-len(USER_DEFINED) :] = [int(TokenType.CONTROL)] * len(USER_DEFINED)
    path = tmp_path_factory.mktemp("control") / "vocabulary.gguf"
    control = Tokenizer(byte_level_file(path, "qwen2", metadata={"tokenizer.ggml.token_type": kinds}))

    def read(form, text, **options):
        parts = gathered(events_of(tokenizer, form, text.encode(), **options))
        for each in (tokenizer, control):
            tokens = each.encode_parts(each.specials.split(text), add_bos=False, verbatim=True)
            assert gathered(events_of(each, form, tokens, **options)) == parts
        return parts

    return read


@pytest.mark.parametrize(
    ("form", "text", "parts"),
    [
        (TAGGED, " a < b \n", [("text", " a < b \n")]),
        (TAGGED, "\n<think>\nHm.\n</think>\n\n  So.", [("thought", "Hm."), ("text", "  So.")]),
        (TAGGED, "<think>\n\n</think>\n\nSo.", [("text", "So.")]),
        (OPENED, "Hm.</think>So. </think>", [("thought", "Hm."), ("text", "So. </think>")]),
        (OPENED, "<think>Hm.</thi", [("thought", "Hm.</thi")]),
        (TAGGED, "One <think>Hm.</think> two", [("text", "One <think>Hm.</think> two")]),
        (BARE, "<think>Hm.</think>", [("text", "<think>Hm.</think>")]),
        (AnswerForm(reasons=True), written("tagged", {}), [("text", written("tagged", {}))]),
        (replace(OPENED, is_json=True), 'Hm.</think>\n"<think>"', [("thought", "Hm."), ("text", '"<think>"')]),
        (OPENED, "Use <tool_call> now.</think>", [("thought", "Use <tool_call> now.")]),
        (OPENED, f"{written('xml', {})}</think>No.", [("thought", written("xml", {})), ("text", "No.")]),
    ],
)
def test_thoughts_are_split_from_text(read, form, text, parts):
    assert read(form, text) == [*parts, STOP]


@pytest.mark.parametrize("ending", ["", "\n", "\n</think>\n"])
def test_a_call_in_a_thought_that_nothing_follows_is_a_call(read, ending):
    assert read(OPENED, f"Hm.\n{written('xml', {'n': 1})}{ending}") == [("thought", "Hm."), *call('{"n": 1}'), CALLED]


@pytest.mark.parametrize("form", [TAGGED, XML, BARE])
def test_two_calls_of_one_tool_stay_separate(read, form):
    text = f"{written(SYNTAXES[form.calls], {'n': 1})}\n{written(SYNTAXES[form.calls], {'n': 2})}\n"
    assert read(form, text) == [*call('{"n": 1}'), *call('{"n": 2}'), CALLED]
    assert read(replace(form, parallel_calls=False), text) == [*call('{"n": 1}'), CALLED]


@pytest.mark.parametrize("form", [TAGGED, XML, BARE])
def test_a_limit_inside_a_call_ends_with_length(read, form):
    text, arguments = written(SYNTAXES[form.calls], {"s": "a b", "n": 12}), '{"s": "a b", "n": 12}'
    for end in range(text.index("a b"), len(text)):
        start, (kind, given), *_, finish = read(form, text[:end], is_cut=True)
        assert (start, kind, finish) == (("call", "f"), "arguments", LENGTH) and arguments.startswith(given)
        assert not _


@pytest.mark.parametrize("form", [TAGGED, XML, BARE])
def test_arguments_are_given_out_as_they_come(form):
    text = written(SYNTAXES[form.calls], {"s": "one two"})
    assert gathered(Reader(form, 0).read(text[: text.index(" two")])) == call('{"s": "one')


@pytest.mark.parametrize(
    ("form", "text", "parts"),
    [
        (TAGGED, f"Wait.\n{written('tagged', {})}\nDone.", [("text", "Wait."), *call("{}"), ("text", "\nDone.")]),
        (TAGGED, '<tool_call>{"arguments": {"n": 1}, "name": "f"}</tool_call>', call('{"n": 1}')),
        (TAGGED, '<tool_call>{"name": "f", "arguments": "{\\"n\\": 1}"}</tool_call>', call('{"n": 1}')),
        (TAGGED, '<tool_call>{"name": "f", "arguments": "{\\"s\\": \\"\\ud800\\"}"}', call('{"s": "\ufffd"}')),
        (TAGGED, '<tool_call>{"name": "other"}</tool_call>', call("{}", "other")),
        (TAGGED, '<tool_call>{"name": "f", "arguments": {"b": True,}', call('{"b": true}')),
        (TAGGED, '<tool_call>{"name":"f","arguments":{"s":"a\n\\d\\u12"}}', call('{"s": "a\\n\\\\d\\\\u12"}')),
        (BARE, '{"type": "function", "name": "f", "parameters": {}}; ' * 2, call("{}") * 2),
        (XML, "<function=f><parameter=s>a</parameter></function>\n</tool_call>", call('{"s": "a"}')),
        (XML, written("xml", {"s": "\n a</parameter>b\n"}), call('{"s": "\\n a</parameter>b\\n"}')),
        (
            XML,
            written("xml", {"s": "1", "n": "1", "b": "False", "level": "1"}),
            call('{"s": "1", "n": 1, "b": false, "level": "1"}'),
        ),
        (
            XML,
            written("xml", {"maybe": "12", "n": "many", "loop": "[1]"}),
            call('{"maybe": "12", "n": "many", "loop": [1]}'),
        ),
        (XML, written("xml", {"maybe": "None", "unknown": "NaN"}), call('{"maybe": null, "unknown": "NaN"}')),
    ],
)
def test_calls_as_models_really_write_them(read, form, text, parts):
    assert read(form, text) == [*parts, CALLED]


@pytest.mark.parametrize(
    ("form", "text", "begun"),
    [
        (TAGGED, "See <tool_call> and </tool_call>.", []),
        (TAGGED, '<tool_call>{"name": "f", "n": 1}</tool_call>', []),
        (TAGGED, '<tool_call>{"name": "f", "arguments": {"n": one}}</tool_call>', call("{")),
        (TAGGED, '<tool_call>{"name": "f", "arguments": {"s": "rm -r /', call('{"s": "rm -r /')),
        (BARE, '{"name": "Ada", "parameters": {}}', []),
        (BARE, f"For example, {written('bare', {})}", []),
        (XML, "<function=other></function>", []),
        (XML, "<tool_call><function=f><parameter=s>a", call('{"s": "a')),
    ],
)
def test_a_malformed_call_is_text_and_its_arguments_are_never_completed(read, form, text, begun):
    assert read(form, text) == [*begun, ("text", text), STOP]


def test_stop_strings_are_sought_only_in_the_text(tokenizer):
    text = f"<think>END</think>E{written('tagged', {'s': 'END'})}ND a END b"
    events = events_of(tokenizer, TAGGED, text.encode(), stop=["END"])
    assert gathered(events[:-1]) == [("thought", "END"), ("text", "E"), *call('{"s": "END"}'), ("text", "ND a ")]
    assert events[-1] == Finish(0, "tool_calls", "END")
    assert events_of(tokenizer, None, b"a END", stop=["D", "END"])[-1] == Finish(0, "stop", "END")


def test_reasoning_tokens_are_counted_and_every_token_keeps_its_logprob(tokenizer):
    answer = Answer(Request(id="test", prompts=[], form=TAGGED), tokenizer, 0)
    tokens = tokenizer.encode("<think>abc</think>So")
    events = [event for token in tokens for event in answer.push(token, Logprob(token, 0.0))]
    assert [each.token for event in events if isinstance(event, Delta) for each in event.logprobs] == tokens
    assert answer.reasoning_tokens == 5


FORMS = st.sampled_from([TAGGED, XML, BARE, OPENED, replace(OPENED, has_budget=True), replace(TAGGED, is_json=True)])
SCRAPS = [*TAGS, *'<>{}[]",:\\ \n\n1xé', "f>", "s>", "n>", "true", '{"name": "f", ', '"arguments": {', '"s": "']
SCRAPS += [piece for syntax in SYNTAXES.values() for piece in written(syntax, {"s": "@", "n": 1}).split("@")] * 3


@pytest.mark.slow
@settings(max_examples=400)
@given(form=FORMS, scraps=st.lists(st.sampled_from(SCRAPS), max_size=14), size=st.integers(1, 9), is_cut=st.booleans())
def test_any_text_is_read_alike_in_any_pieces_and_whole_calls_are_json(form, scraps, size, is_cut):
    def parts(pieces):
        reader = Reader(form, 0)
        read = [part for piece in pieces for part in reader.read(piece)] + reader.end("", is_cut=is_cut)
        return gathered(Finish(0, "tool_calls") if isinstance(part, CallEnd) else part for part in read)

    text = "".join(scraps)
    whole = parts([text])
    assert parts(text[start : start + size] for start in range(0, len(text), size)) == whole
    for index in (index for index, part in enumerate(whole) if part == CALLED):
        assert isinstance(json.loads(whole[index - 1][1]), dict)
    if not is_cut:
        assert sum(said.count("é") for _, said in whole) >= text.count("é")


VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.text(), st.lists, max_leaves=4)


@pytest.mark.slow
@given(form=st.sampled_from([TAGGED, XML, BARE]), s=st.text(), o=st.dictionaries(st.text(), VALUES, max_size=2))
def test_any_arguments_come_back_as_they_were_written(read, form, s, o):
    _, (_, arguments), finish = read(form, written(SYNTAXES[form.calls], {"s": s, "o": o}))
    assert (json.loads(arguments), finish) == ({"s": s, "o": o}, CALLED)


@pytest.mark.parametrize("form", [None, TAGGED], ids=["plain text", "a chat"])
def test_tokens_pushed_in_runs_give_the_same_events(tokenizer, form):
    script = "<think>\nLet me see, naïvely.\n</think>\n\nHere it is: 日本語.\n" + written("tagged", {"n": 1})
    tokens = tokenizer.encode_parts(tokenizer.specials.split(script), add_bos=False, verbatim=True)
    singly, in_runs = (Answer(Request(id="test", prompts=[], form=form), tokenizer, 0) for _ in range(2))
    expected = [event for token in tokens for event in singly.push(token)] + singly.end(is_cut=False)
    events = [event for at in range(0, len(tokens), 5) for event in in_runs.push_run(tokens[at : at + 5])]
    events += in_runs.end(is_cut=False)
    assert gathered(events) == gathered(expected) and len(events) == len(expected)
    assert in_runs.reasoning_tokens == singly.reasoning_tokens
