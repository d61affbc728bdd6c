"""Tables and the plot, from a file of results."""

import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks.card import CardInfo
from benchmarks.compare import main
from benchmarks.machine import Limits
from benchmarks.measures import FLOOR, LLAMA_CPP, PARKADE, Measure, all_measures, step_measures
from benchmarks.overhead import Figure
from benchmarks.results import Comparison, Memory, Overhead, Results, Runs, load, save
from benchmarks.speculation.records import Outcome, Speculation
from benchmarks.work import Work

WORK = Work(10**8, 0, 0.0, 0, kv_bytes_per_token=0, recurrent_bytes=0, layer_weights=10**8, output_weights=0)
LIMITS = [Limits(gigabytes * 1e9, 1e11, "AVX2 maddubs") for gigabytes in (10, 5, 8, 20)]
RUNS = [
    Runs("prefill", PARKADE, "", [300, 290, 330]),
    Runs("prefill", LLAMA_CPP, "flash", [200, 190, 210]),
    Runs("prefill", LLAMA_CPP, "plain", [100, 100, 400]),
    Runs("prefill", "fork", "", [310, 320, 330]),
    Runs("decode", PARKADE, "", [55, 56, 54]),
    Runs("decode", LLAMA_CPP, "flash", [40, 41, 42]),
    Runs("decode", LLAMA_CPP, "plain", [50, 49, 51]),
    Runs("decode", "fork", "", [44, 44, 44]),
    Runs("streams", PARKADE, "", [200, 200, 200]),
    Runs("streams", LLAMA_CPP, "flash", [100, 100, 100]),
]
MEASURES = [  # With the targets that the file of version 1 has.
    Measure("prefill", True, 512, target=1.4),
    Measure("decode", False, 64, target=1.15),
    Measure("streams", False, 64, target=2.0, streams=8),
]
FULL = Comparison("Fast & <small>", WORK, MEASURES, RUNS, LIMITS)
ALONE = Comparison(
    "Odd", WORK, MEASURES[1:2], RUNS[4:5], LIMITS, {LLAMA_CPP: "no such type"}, [], Memory(2**31, 2**30, 2**30)
)
DRAFTS = Speculation("Drafts", [Outcome("ngram", "quoting", [20], [50], [4])])
HOST = Overhead("Host", [Figure("starting", "s", [1, 1.5, 5], 2), Figure("a gap", "µs", [300], 300)])
RESULTS = Results("Some processor", 2, 3, LIMITS[0], {"fork": "llama-bench -rtr 1"}, [FULL, ALONE], [DRAFTS], [HOST])


@pytest.fixture
def saved(tmp_path):
    save(RESULTS, path := tmp_path / "runs.json")
    return path


@pytest.fixture
def plot():
    pytest.importorskip("matplotlib")
    from benchmarks import plot

    return plot


def test_all_runs_come_back(saved):
    assert load(saved) == RESULTS


def test_a_file_of_version_1_still_loads(capsys):
    """It was written from RESULTS by the last code that wrote that version."""
    path = Path(__file__).with_name("results_v1.json")
    assert load(path) == replace(RESULTS, version=1)
    main(["--load", str(path)])
    assert capsys.readouterr().out.startswith("Some processor; threads: 2")


def test_results_from_a_card_name_it_and_need_limits_only_before_and_after(saved, capsys):
    card = CardInfo("RTX 3090", 86, 24 * 2**30, {"driver": "580.95"})
    save(replace(RESULTS, card=card, parkade="0.1.0", comparisons=[replace(FULL, limits=LIMITS[:2])]), saved)
    main(["--load", str(saved)])
    output = capsys.readouterr().out
    assert output.startswith("On the card: RTX 3090, sm_86, 24.00 GiB; driver 580.95.")
    assert "Parkade is 0.1.0." in output and "55% of bandwidth" in output


def test_tables_have_ratios_targets_and_shares(saved, capsys):
    main(["--load", str(saved)])
    lines = re.sub(" +", " ", capsys.readouterr().out).splitlines()
    for expected in (
        "| prefill 512 | 300.0 (290.0 to 330.0) | 60% of int8 peak | 200.0 (190.0 to 210.0) | 1.50× (1.4×) "
        "| 320.0 (310.0 to 330.0) | 0.94× (1×, MISSED) |",
        # The rounds are held against 10, 8 and 20 GB/s, so their shares are 55%, 70% and 27%.
        "| decode 64 | 55.0 (54.0 to 56.0) | 55% of bandwidth | 50.0 (49.0 to 51.0) | 1.10× (1.15×, MISSED) "
        "| 44.0 (44.0 to 44.0) | 1.25× (1×) |",
        "| 8 streams, total | 200.0 (200.0 to 200.0) | 40% of int8 peak | 100.0 (100.0 to 100.0) | 2.00× (2×) | | |",
        "| time of 8-row step / 1-row step | 2.20 | | 4.00 | | | |",
        "| decode 64 | 55.0 (54.0 to 56.0) | 55% of bandwidth | failed | |",
        "llama.cpp failed: no such type",
        "| ngram | quoting | 50.0 | 20.0 | 2.50× | 4.00 |",
        "| starting | 1.50 (1.00 to 5.00) | 2.50 | s | under 2 |",
        "| a gap | 300.0 | 300.0 | µs | under 300, MISSED |",
    ):
        assert expected in lines


def test_each_round_of_decode_is_held_against_that_rounds_floor(saved, capsys):
    runs = [*RUNS, Runs("decode", FLOOR, "", [110, 56, 60])]
    save(replace(RESULTS, comparisons=[replace(FULL, measures=all_measures()[:2], runs=runs)]), saved)
    main(["--load", str(saved)])
    output = re.sub(" +", " ", capsys.readouterr().out)
    assert "| decode 64 | 60.0 (56.0 to 110.0) | 90.0 (50.0 to 100.0) |" in output
    assert "| 1.10× (1.3×, MISSED) | 44.0 (44.0 to 44.0) | 1.25× (1.1×) |\n" in output


def test_models_of_one_weight_type_share_a_table(saved, capsys):
    runs = [Runs("rows-2", PARKADE, "", [60] * 3), Runs("rows-2", LLAMA_CPP, "", [40] * 3)]
    first = Comparison("Q4_K", WORK, step_measures()[1:2], runs, LIMITS)
    second = replace(first, title="Q5_K", runs=[*runs, Runs("rows-2", "fork", "", [80] * 3)])
    save(replace(RESULTS, comparisons=[first, FULL, second]), saved)
    main(["--load", str(saved)])
    assert re.sub(" +", " ", capsys.readouterr().out).endswith("| Q4_K | 1.50 / – |\n| Q5_K | 1.50 / 0.75 |\n")


def test_the_plot_puts_bars_and_targets_on_its_axis(plot, saved, tmp_path):
    main(["--load", str(saved), "--plot", str(path := tmp_path / "runs.svg")])
    assert path.read_text(encoding="utf-8") == plot.svg(RESULTS)
    texts = {each.text for each in ElementTree.parse(path).findall(".//{*}text")}
    assert {"Fast & <small>", "fork", "1.60×", "0.88×"} <= texts and "Odd" not in texts

    [panel] = plot.draw(RESULTS).axes
    bars = [each[0].get_width() for each in panel.containers if each.get_label() == PARKADE]
    targets = [each.get_segments()[0][0, 0] for each in panel.collections if each.get_label() == "Parkade's target"]
    assert bars == pytest.approx([1.5, 1.1, 2])
    assert targets == pytest.approx([1.4, 1.15, 2])


def test_a_plot_needs_llama_cpp(plot, saved, tmp_path):
    save(replace(RESULTS, comparisons=[ALONE]), saved)
    with pytest.raises(SystemExit, match="nothing to plot"):
        main(["--load", str(saved), "--plot", str(tmp_path / "runs.svg")])


@pytest.mark.parametrize(
    ("text", "complaint"),
    [('{"version": 99}', "version 99"), ('{"version": 1}', "missing"), ("[]", "not a file of"), ("", "not a file of")],
)
def test_other_files_are_refused(saved, text, complaint):
    saved.write_text(text)
    with pytest.raises(SystemExit, match=complaint):
        main(["--load", str(saved)])
