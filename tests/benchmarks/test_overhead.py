"""The figures of the host's overhead, on inputs whose answers are known. No test depends on the machine's speed."""

import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from api.client.connection import Client
from api.client.launch import local_server
from benchmarks import overhead
from benchmarks.overhead import Load
from benchmarks.tree_overhead import Reading, wide_steps
from testkit.models.llama import write_llama

IDLE_CARD_STEP_S = 0.01  # Importing benchmarks/idle_card/cupy.py for this would disable the kernel check here.


def test_step_times_are_the_means_between_readings_taken_while_every_stream_decodes():
    readings = [  # Decoding requests, steps, busy seconds and device seconds.
        (0, 1, 5.0, 1.0),  # The stream is not decoding yet.
        (1, 10, 6.0, 2.0),
        (1, 20, 7.0, 2.75),
        (1, 20, 7.0, 2.75),  # No step has run since the reading before.
        (1, 25, 9.0, 4.55),
    ]
    statuses = (
        {"requests": {"DECODING": decoding}, "work": {"steps": steps, "busy_s": busy_s, "device_s": device_s}}
        for decoding, steps, busy_s, device_s in readings
    )
    client = SimpleNamespace(
        tokenize=lambda text: [1],
        stream=lambda path, body: nullcontext(range(len(readings) * overhead.WINDOW_CHUNKS)),
        status=lambda: next(statuses),
    )
    times = overhead.step_times(client, Load())
    assert times == [pytest.approx((0.025, 0.1)), pytest.approx((0.04, 0.4))]
    assert [each.share for each in times] == pytest.approx([0.25, 0.1])


def test_a_wide_step_is_all_the_cpu_time_between_two_results_of_16_rows_in_the_timed_range():
    readings = [(90, 16, 0, 0), (100, 16, 1, 2), (110, 16, 4, 7), (120, 1, 5, 9), (121, 16, 6, 11), (130, 16, 8, 15)]
    assert list(wide_steps([Reading(*each) for each in readings], range(100, 200))) == [(3, 5), (2, 4)]


@pytest.mark.slow
def test_a_real_server_reports_the_totals_that_step_times_need(tmp_path):
    model = write_llama(tmp_path / "deep.gguf", layers=16, width=256, ffn=512)
    with local_server([str(model), "--threads=1"]) as server, Client(server.url) as client:
        times = overhead.step_times(client, Load(2, logprobs=True, output_tokens=1500))
    assert times and all(0 < each.share < 1 for each in times)


@pytest.mark.slow
def test_the_cuda_host_path_has_a_sample_for_each_step_that_leaves_out_the_wait_for_the_card():
    with overhead.idle_card() as gaps_s:
        began_s = time.perf_counter()
        samples = gaps_s(Load(logprobs=True, output_tokens=128))
        elapsed_s = time.perf_counter() - began_s
    assert overhead.WINDOW_CHUNKS < len(samples) < 128 and min(samples) > 0
    assert sum(samples) <= elapsed_s - 127 * IDLE_CARD_STEP_S


@pytest.mark.slow
def test_the_first_start_is_not_counted(tiny_model, monkeypatch):
    clock = iter([0, 7, 10, 12])
    monkeypatch.setattr(overhead, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    assert overhead.start_times_s(tiny_model, rounds=1) == [2]
