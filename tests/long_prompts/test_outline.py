"""Finding the bulk, the question and the places to cut, with no model."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import Source
from engine.compression.outline import outline_of
from engine.compression.ranking import ranked
from engine.compression.sentences import MOST_CHARS, sentence_ends
from engine.compression.task import Cutting
from engine.prefixes.stops import least_missed
from engine.text.literals import Literals
from tests.long_prompts.texts import document

BULK, QUESTION = document(100), "Where is the key?"
SPECIALS = Literals({"<|im_start|>": 1, "<|im_end|>": 2})


def pieces(text):
    return [text[start:stop] for start, stop in pairwise([0, *sentence_ends(text, 0, len(text))])]


def outline(*turns, **options):
    """The question, and the messages with none of their bulk."""
    messages = [{"role": role, "content": content} for role, content in turns]
    found = outline_of(messages, SPECIALS, **{"settled": 0, "takes_short": False} | options)
    left = Cutting(Source(messages, list), found).keeping(())
    return found.question, [left.get(index, content) for index, (_, content) in enumerate(turns)]


@pytest.mark.parametrize(
    "expected",
    [
        ["Dr. Jones paid 3.50 for it, e.g. in cash.", " J. Smith did not pay at all!", ' "Why not?" asked the clerk.'],
        ["A sentence that is\nwrapped over two lines.\n", "A heading with no stop\r\n\r\n", "And then the last one"],
        ["今天的天气非常好，我们去公园散步吧。", "明天可能会下雨，所以请你记得带伞。"],
        [f"value_{index} = compute({index})\n" * 11 for index in range(3)],
    ],
    ids=["abbreviations", "wrapped", "chinese", "code"],
)
def test_cuts_fall_on_sentence_or_line_ends(expected):
    assert pieces("".join(expected)) == expected


@settings(max_examples=200)
@given(st.lists(st.sampled_from(["a" * 300, "Word ", ". ", "\n", "\r\n", " ", "?", "。", "é", "A"]), max_size=60))
def test_the_pieces_make_up_the_text_and_are_bounded(parts):
    found = pieces(text := "".join(parts))
    assert "".join(found) == text and all(0 < len(piece) <= MOST_CHARS for piece in found)


@pytest.mark.parametrize(
    ("turns", "staying"),
    [
        ([("user", f"{BULK}\n\n{QUESTION}")], [QUESTION]),
        ([("user", f"{BULK} {QUESTION}")], [QUESTION]),
        ([("user", f"{BULK}\r\n\r\n{QUESTION}\r\n")], [f"{QUESTION}\r\n"]),
        ([("user", f"{QUESTION}\n\n{BULK}")], [f"{QUESTION}\n\n"]),
        ([("user", f"Read this.\n\n{BULK}\n\n{QUESTION}\n\nAnswer briefly.")], [f"{QUESTION}\n\nAnswer briefly."]),
        ([("user", f"{BULK}\n\n{QUESTION}\nA. Here\nB. There")], [f"{QUESTION}\nA. Here\nB. There"]),
        ([("user", BULK), ("assistant", "Got it."), ("user", QUESTION)], ["[…]", "Got it.", QUESTION]),
        ([("user", QUESTION), ("assistant", ""), ("tool", BULK)], [QUESTION, "", "[…]"]),
        ([("system", BULK), ("user", f"{BULK}\n\n{QUESTION}")], [BULK, QUESTION]),
        ([("user", "Why?"), ("assistant", "So."), ("user", f"{BULK}\n\n{QUESTION}")], ["Why?", "So.", QUESTION]),
    ],
)
def test_the_question_is_found_and_stays_whole(turns, staying):
    question, left = outline(*turns)
    assert left == staying and question.startswith(QUESTION) and "Item" not in question


def test_the_question_may_be_in_an_earlier_message_than_the_bulk():
    question, left = outline(("user", QUESTION), ("assistant", "Send the text."), ("user", BULK))
    assert question == QUESTION and left[:2] == [QUESTION, "Send the text."] and len(left[2]) < 120


def test_an_order_is_a_question_too_and_a_long_one_stays_whole():
    assert outline(("user", f"{BULK}\n\nSummarise the text."))[0] == "Summarise the text."
    brief = f"{document(40, 1)} {QUESTION}"
    assert outline(("user", BULK * 5), ("user", brief))[1][1] == brief


def test_a_chat_spelt_out_in_a_prompt_keeps_its_markers_and_its_system_text():
    opening, closing = (
        f"<|im_start|>system\n{BULK}<|im_end|>\n<|im_start|>user\n",
        "<|im_end|>\n<|im_start|>assistant\n",
    )
    question, [left] = outline(("user", f"{opening}{BULK}\n\n{QUESTION}{closing}"))
    assert question == QUESTION and left == f"{opening}\n{QUESTION}{closing}"


def test_short_and_settled_messages_are_bulk_only_as_a_last_resort():
    turns = [("user", BULK), ("assistant", "A short answer."), ("user", QUESTION)]
    assert outline(*turns, settled=1)[1] == [content for _, content in turns]
    assert outline(*turns, takes_short=True)[1] == ["[…]", "[…]", QUESTION]


def test_a_rare_name_in_one_of_the_best_sentences_brings_its_other_mention():
    texts = [
        "The mill is run by Korvik.",
        *(f"The mill has {count} wheels." for count in range(9)),
        "Korvik is Danish.",
    ]
    assert list(ranked(list(range(len(texts))), texts.__getitem__)) == [0, 1, 2, 10, *range(3, 10)]


def test_snapshots_thin_out_with_age():
    positions = []
    for position in range(100, 10_001, 100):
        positions.append(position)
        if len(positions) > 6:
            del positions[least_missed(positions)]
    gaps = [after - before for before, after in pairwise(positions)]
    assert positions[0] == 100 and positions[-2:] == [9900, 10_000] and gaps == sorted(gaps, reverse=True)
