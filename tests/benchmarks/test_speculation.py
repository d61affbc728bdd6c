"""The speculation benchmark, with scripted servers in place of both engines."""

import argparse
import json
import re
from contextlib import contextmanager
from pathlib import Path

import pytest

from api.client.connection import ServerError
from benchmarks import tables
from benchmarks.measures import LLAMA_CPP
from benchmarks.speculation import llama_server, prompts, run, servers
from benchmarks.speculation.flags import add_flags
from benchmarks.speculation.llama_server import LlamaServer
from benchmarks.speculation.records import Speculation
from benchmarks.trials import Setup


class Scripted:
    """A server whose answers have 10 decoded tokens, and take the milliseconds that `script` gives for a request."""

    def __init__(self, script, accepted=0, text="the same"):
        self.script, self.accepted, self.text, self.asked = script, accepted, text, []

    def tokenize(self, text):
        return text

    def post(self, path, body):
        if path == "/apply-template":
            return json.dumps({"prompt": body["messages"][-1]["content"]})
        self.asked.append(body)
        drafts = {"draft_n": self.accepted, "draft_n_accepted": self.accepted}
        timings = {"predicted_n": 11, "predicted_ms": self.script(body), **drafts}
        return json.dumps({"content": self.text, "timings": timings})


@pytest.fixture
def benchmark(monkeypatch):
    """A function that runs the benchmark on Parkade's four scripted servers, and on llama.cpp's by setting."""

    def measure(ours, theirs, *flags):
        waiting = iter(ours)
        monkeypatch.setattr(run, "_parkade", contextmanager(lambda arguments: (yield next(waiting))))
        monkeypatch.setattr(run, "locate", Path)
        monkeypatch.setattr(servers, "_wait_until_quiet", lambda: None)
        monkeypatch.setattr(LlamaServer, "faster_attention", lambda self: "on")
        monkeypatch.setattr(LlamaServer, "serving", contextmanager(lambda self, name, _: (yield theirs[name]())))
        add_flags(parser := argparse.ArgumentParser())
        options = parser.parse_args(["--llama-server=true", *(f"--llama-setting={each}" for each in theirs), *flags])
        list(run.run(result := Speculation("any"), Path("target"), Setup(1, 1, [], [], None), options))
        return result, re.sub(" +", " ", tables.section(result))

    return measure


def steady(milliseconds, accepted=5, **fields):
    return Scripted(lambda body: milliseconds, accepted, **fields)


def four_of_ours():
    return [steady(1000, 0), steady(500), steady(400), steady(250, 8)]


def test_there_are_ten_different_prompts_of_each_kind():
    chats = prompts.chats()
    assert {kind: len(set(map(json.dumps, each))) for kind, each in chats.items()} == dict.fromkeys(prompts.KINDS, 10)
    assert all([each["role"] for each in chat[1:]] == ["user", "assistant"] * 2 + ["user"] for chat in chats["agent"])


def test_the_peers_best_setting_for_each_kind_answers_every_prompt(benchmark):
    theirs = {
        "for code": lambda: Scripted(lambda body: 300 if "code alone" in body["prompt"] else 900, 2),
        "for chat": lambda: Scripted(lambda body: 800 if "code alone" in body["prompt"] else 500, 2),
        "middling": lambda: steady(600),
        "slow": lambda: steady(2000, 0),
    }
    result, report = benchmark(four_of_ours(), theirs, "--kinds=code,chat")
    lasted = {name: total.answers for name, total in result.totals(LLAMA_CPP, "code", 0.7).items()}
    assert lasted == {"for code": 10, "middling": 2, "for chat": 1, "slow": 1}
    assert (
        "| code | 0 | 10 | 10.0 (0.00) | 20.0 (1.00) | 25.0 (1.00) | 40.0 (4.00) | 33.3 (0.25) | for code |" in report
    )
    assert "| code | 0 | 2.00× (0.98×) | 4.00× | 1.60× (0.95×) | 1.20× (1.3×, MISSED) |" in report
    assert "| 20.0 (0.25) | for chat |" in report
    assert "llama.cpp never drafted with `slow`." in report and "all gave the same answers" in report


def test_a_setting_that_remembers_answers_never_sees_a_prompt_twice(benchmark):
    started = []
    theirs = {"--spec-type ngram-mod": lambda: started.append(steady(500)) or started[-1]}
    benchmark(four_of_ours(), theirs, "--prompts=2")
    assert [len({body["prompt"] for body in each.asked}) for each in started] == [9, 9]
    assert [len(each.asked) for each in started] == [9, 9]


def test_a_peer_that_fails_midway_is_noted_and_gives_no_ratio(benchmark):
    def script(body):
        if body["seed"] > 1:
            raise ServerError("it crashed")
        return 500

    _, report = benchmark(four_of_ours(), {"frail": lambda: Scripted(script, 5)}, "--kinds=chat", "--prompts=3")
    assert "llama.cpp failed with `frail`: it crashed" in report
    assert "| chat | 0 | 2.00× (0.98×) | 4.00× | 1.60× (0.95×) | |" in report


def test_an_answer_that_speculation_changed_is_reported(benchmark):
    ours = [*four_of_ours()[:3], steady(250, text="another")]
    result, report = benchmark(ours, {"any": lambda: steady(500)}, "--kinds=chat", "--prompts=1", "--temperatures=0.7")
    [change] = result.changed_answers()
    assert change in report and "chat prompt 1 at temperature 0.7 differs between plain and mix" in change


def test_the_usual_settings_try_ngrams_a_draft_model_and_both():
    kinds = {("ngram" in each, llama_server.uses_draft_model(each)) for each in llama_server.SETTINGS}
    assert kinds == {(True, False), (False, True), (True, True)}
