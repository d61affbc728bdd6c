import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from api.client.llama_bench import LlamaBench, PeerFailed
from api.errors import CommandError
from benchmarks.compare import main
from benchmarks.machine import Limits
from benchmarks.measures import PARKADE, all_measures, step_measures
from benchmarks.results import Comparison
from benchmarks.rounds import Trial, run_rounds
from benchmarks.trials import llama_bench_trials

MEASURES = PREFILL, DECODE, *_ = all_measures()
MODEL = Path("a model.gguf")


def entry(prompt, output, speed, **fields):
    test = {"model_type": 'a "{" b', "n_threads": 3, "n_prompt": prompt, "n_gen": output, "avg_ts": speed}
    return json.dumps(test | {"samples_ts": [speed]} | fields, indent=2)


def array(*entries, notice=""):
    return f"[\n{notice}" + ",\n".join(entries) + "\n]\n"


@pytest.fixture
def fake(tmp_path):
    """A program that prints what it is told to, and adds its arguments to a file."""

    def write(stdout="", stderr="", status=0):
        program = tmp_path / "fake bench"
        lines = ["#!/bin/sh", 'printf "%s\\n" "$@" >> "$0.calls"', f"printf %s {shlex.quote(stdout)}"]
        program.write_text("\n".join([*lines, f"printf %s {shlex.quote(stderr)} >&2", f"exit {status}"]))
        program.chmod(0o755)
        return str(program)

    return write


def calls(program):
    return Path(f"{program}.calls").read_text().splitlines()


@pytest.mark.parametrize("notice", ["", "============ Repacked 225 tensors {of 290}\n"])
def test_one_process_gives_prefill_and_decode(fake, notice):
    program = fake(array(entry(512, 0, 200.5), entry(0, 64, 50.25), notice=notice))
    [trial] = llama_bench_trials(LlamaBench.parse(f"fork={shlex.quote(program)} -rtr 1"), MODEL, 3, MEASURES)
    assert (trial.engine, trial.measures, trial.run()) == ("fork", [PREFILL, DECODE], [200.5, 50.25])
    assert calls(program) == shlex.split("-rtr 1 -m 'a model.gguf' -t 3 -p 512 -n 64 -ngl 0 -r 1 -o json")


def test_it_runs_only_what_is_asked_for(fake):
    peer = LlamaBench.parse(program := fake(array(entry(0, 64, 50))))
    assert peer.speeds(MODEL, 3, [DECODE]) == [50]
    assert "-p 0 -n 64" in " ".join(calls(program))
    assert llama_bench_trials(peer, MODEL, 3, MEASURES[2:]) == []


def test_single_steps_are_repeated_in_a_process_of_their_own(fake):
    program = fake(array(entry(512, 0, 200), entry(1, 0, 50), entry(2, 0, 90)))
    trials = llama_bench_trials(LlamaBench.parse(program), MODEL, 3, [PREFILL, *step_measures()[:2]])
    assert [trial.run() for trial in trials] == [[200], [50, 90]]
    assert "-p 1,2 -n 0 -ngl 0 -r 8" in " ".join(calls(program))


def test_the_users_own_placement_is_kept(fake):
    program = fake(array(entry(0, 64, 40, gpu_info="RTX 3090", cuda=True)))
    LlamaBench.parse(f"{shlex.quote(program)} -ngl 20", on_card=True).speeds(MODEL, 3, [DECODE])
    assert calls(program).count("-ngl") == 1 and "999" not in calls(program)


@pytest.mark.parametrize("build", [{"backends": "CUDA"}, {"cuda": True}])
def test_on_a_card_every_layer_is_offloaded(fake, build):
    card = {"gpu_info": "RTX 3090"} | build
    program = fake(array(entry(512, 0, 900, **card), entry(16, 0, 300, **card), entry(0, 64, 40, **card)))
    measures = [PREFILL, DECODE, replace(PREFILL, tokens=16)]
    assert LlamaBench.parse(program, on_card=True).speeds(MODEL, 3, measures) == [900, 40, 300]
    assert "-p 512,16 -n 64 -ngl 999" in " ".join(calls(program))


@pytest.mark.parametrize("build", [{}, {"backends": "CUDA", "gpu_info": ""}, {"backends": "Vulkan", "gpu_info": "A"}])
def test_a_build_that_did_not_use_cuda_is_no_peer_on_a_card(fake, build):
    with pytest.raises(PeerFailed, match="did not run on the card"):
        LlamaBench.parse(fake(array(entry(0, 64, 40, **build))), on_card=True).speeds(MODEL, 3, [DECODE])


def test_the_fastest_setting_counts_if_it_is_the_same_test(fake):
    others = entry(0, 64, 90, n_threads=8), entry(0, 64, 91, n_depth=10), entry(0, 8, 92), entry(512, 64, 93)
    program = fake(array(entry(0, 64, 40), entry(0, 64, 55), entry(0, 64, 45), *others))
    assert LlamaBench.parse(program).speeds(MODEL, 3, [DECODE]) == [55]


@pytest.mark.parametrize(
    "output", ["", "| model | t/s |", "[1, 2]", '[{"n_prompt": 0, "n_gen"', entry(0, 64, 0), entry(0, 64, "fast")]
)
def test_garbage_is_a_failure(fake, output):
    with pytest.raises(PeerFailed, match="no speed for decode 64"):
        LlamaBench.parse(fake(output)).speeds(MODEL, 3, [DECODE])


def test_a_crash_names_its_signal():
    with pytest.raises(PeerFailed, match=r"^killed by signal 15$"):
        LlamaBench.parse("sh -c 'kill $$'").speeds(MODEL, 3, [DECODE])


def test_a_peer_that_fails_is_not_run_again_and_the_rest_go_on(fake):
    program = fake("[\n", "main: error: failed to load model\nbye\n", status=1)
    comparison = Comparison("any", None, MEASURES)
    trials = [
        *llama_bench_trials(LlamaBench.parse(program), MODEL, 3, MEASURES),
        Trial(PARKADE, [DECODE], iter([[1], [2]]).__next__),
    ]
    run_rounds(comparison, trials, 2, lambda: Limits(1, 1, "any"))
    assert comparison.failures == {"llama-bench": "exit status 1: main: error: failed to load model"}
    assert calls(program).count("-m") == 1
    assert (comparison.speeds(DECODE, PARKADE), len(comparison.limits)) == ([1, 2], 3)


def test_only_a_variant_that_is_far_slower_is_dropped():
    comparison, speeds = Comparison("any", None, MEASURES), {"fast": 100, "close": 80, "slow": 70}
    trials = [Trial("peer", [DECODE], lambda speed=speed: [speed], name) for name, speed in speeds.items()]
    run_rounds(comparison, [*trials, Trial(PARKADE, [DECODE], lambda: [1])], 3)
    assert [len(each.tokens_per_s) for each in comparison.runs] == [3, 3, 1, 3]


@pytest.mark.parametrize("text", ["", "name=", "{folder}", "name={folder}/absent -rtr 1", "'unclosed"])
def test_a_bad_command_is_refused(tmp_path, text):
    with pytest.raises(CommandError, match="--llama-bench"):
        LlamaBench.parse(text.format(folder=tmp_path))


def test_peers_are_checked_before_anything_is_measured(fake, tmp_path, capsys):
    with pytest.raises(SystemExit, match="is not an executable file"):
        main([str(MODEL), f"--llama-bench={tmp_path}/absent"])
    with pytest.raises(SystemExit, match="two engines are called llama-bench"):
        main([str(MODEL), *[f"--llama-bench={fake()}"] * 2])
    assert capsys.readouterr().out == ""
