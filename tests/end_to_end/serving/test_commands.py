import json
import os
import pty
import select
import signal
import socket
import statistics
import subprocess
import sys
from contextlib import contextmanager
from importlib.metadata import version

import httpx
import pytest

from api.client.measure import steady_speed
from api.errors import CommandError
from testkit.models.llama import write_scripted
from testkit.server import PARKADE, eventually, parkade, plan, serve

SMALL_BENCH = ["--prompt-tokens", 40, "--max-tokens", 300, "--clients", 2]


def one_line(result, status):
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    [line] = result.stderr.splitlines()
    return line


@contextmanager
def terminal(*arguments):
    """Run a command on a terminal. Yields the process, and a function that types and waits for some output."""
    ours, theirs = pty.openpty()

    def type_until(keys, expected):
        os.write(ours, keys.encode())
        shown = b""
        while expected.encode() not in shown:
            assert select.select([ours], [], [], 30)[0], shown
            shown += os.read(ours, 4096)
        return shown.decode(errors="replace")

    with subprocess.Popen([*PARKADE, *arguments], stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            yield process, type_until
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_version_and_help():
    assert parkade("--version").stdout == f"parkade {version('parkade')}\n"
    assert all(command in parkade("--help").stdout for command in ("serve", "plan", "chat", "bench", "trace", "sleep"))
    for command, flag in [("serve", "--memory"), ("plan", "--json"), ("chat", "--system"), ("bench", "--clients")]:
        assert flag in parkade(command, "--help").stdout
    assert one_line(parkade("serv"), 2) == "parkade: unknown command 'serv'; did you mean serve?"
    assert "PARKADE_MEMORY" in one_line(parkade("serve", "m", env={"PARKADE_MEMORY": "lots"}), 2)


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [("api.cli", {"engine", "httpx"}), ("api.commands.chat", {"engine"}), ("api.commands.serve", {"httpx"})],
)
def test_a_command_imports_only_what_it_needs(module, unwanted):
    code = f"import sys, {module}; print(*sys.modules)"
    assert not unwanted & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


@pytest.mark.parametrize("damage", ["tensors", "metadata", "web page"])
def test_a_damaged_file_ends_start_up_with_one_line(tiny_model, tmp_path, damage):
    whole = tiny_model.read_bytes()
    content, defect = {
        "tensors": (whole[: len(whole) * 9 // 10], "cut short"),
        "metadata": (whole[:1000], "cut short"),
        "web page": (b"<!DOCTYPE html><html><body>Sign in</body></html>", "web page"),
    }[damage]
    (file := tmp_path / "damaged.gguf").write_bytes(content)
    line = one_line(parkade("serve", file, "--port", 0, "--jinja"), 1)
    assert str(file) in line and defect in line


def test_a_busy_port_is_found_before_the_model_is_looked_at():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = one_line(parkade("serve", "missing.gguf", "--port", port, "--log-format", "json"), 1)
    assert json.loads(line)["message"] == f"cannot listen on --host 127.0.0.1 --port {port}: Address already in use"


def test_the_console_log_gives_notices_and_the_url_and_ctrl_c_is_quiet(tiny_model):
    with terminal("serve", "-m", tiny_model, "--port", "0", "-ngl", "99") as (process, type_until):
        assert "--n-gpu-layers changed nothing" in type_until("", "http://127.0.0.1:")
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in type_until("", "stopped")
        assert process.wait(30) == 0


def test_at_the_info_level_a_request_is_one_line_and_the_trace_route_has_the_rest(tiny_model):
    command = [*PARKADE, "serve", str(tiny_model), "-t", "1", "--port=0", "--log-format=json", "--log-level=info"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        try:
            records = map(json.loads, process.stderr)
            url = next(record["url"] for record in records if record["event"] == "ready")
            with httpx.Client(base_url=url, trust_env=False) as http:
                http.post("/v1/completions", json={"prompt": "a", "max_tokens": 4})
                assert next(records)["event"] == "summary"
                assert "transition" in [event["event"] for event in http.get("/trace").json()["events"]]
                assert http.post("/v1/completions", json={"prompt": "a" * 3000}).status_code == 400
            process.terminate()
            assert [record["event"] for record in records if "request_id" in record] == ["refuse", "summary"]
        finally:
            process.kill()


def test_uvicorns_own_lines_are_json_too_and_are_not_repeated(tiny):
    for _ in range(20):
        with socket.create_connection(("127.0.0.1", tiny.http.base_url.port), timeout=30) as connection:
            connection.sendall(b"not http\r\n\r\n")
            assert connection.recv(12) == b"HTTP/1.1 400"
    assert len(eventually(lambda: tiny.trace(logger="uvicorn.error", level="warning"))) == 1


def test_plan(tiny_model):
    flags = [tiny_model, "--memory", "64MiB", "--prompt-tokens", 100, "--max-tokens", 10]
    planned = plan(*flags)
    assert (planned["fits"], planned["budget_bytes"], planned["max_tokens_granted"]) == (True, 2**26, 10)
    assert planned["peak_bytes"] == max(sum(phase["items"].values()) for phase in planned["phases"])

    table = parkade("plan", *flags)
    assert table.returncode == 0
    assert all(word in table.stdout for word in ("PREFILL", "DECODING", "kv", "scratch", "Fits", "64.0 MiB"))
    refusal = parkade("plan", *flags[:3], "--prompt-tokens", "4K")
    assert refusal.returncode == 1 and "Does not fit: prompt is too long: 4096 tokens" in refusal.stdout
    assert "missing.gguf" in one_line(parkade("plan", "missing.gguf"), 2)
    assert "--prompt-tokens" in one_line(parkade("plan", tiny_model, "--prompt-tokens", "many"), 2)


def test_chat_prints_a_models_text_as_text(tmp_path):
    model = write_scripted(tmp_path / "sly.gguf", [b"[bold]a", b"\x1b[2J", "\u2028".encode(), b"\nb"])
    with serve(model) as server:
        result = parkade("chat", "--url", f"{server.url}/v1", stdin="two\nlines\n")
    assert (result.returncode, result.stdout, result.stderr) == (0, "[bold]a[2J\u2028\nb\n", "")


def test_chat_explains_what_went_wrong(tiny):
    assert "prompt is too long" in one_line(parkade("chat", "--url", tiny.url, stdin="x" * 3000), 1)
    assert "404" in one_line(parkade("chat", "--url", f"{tiny.url}/elsewhere", stdin="hi"), 1)
    assert "empty" in one_line(parkade("chat", "--url", tiny.url), 2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{closed.getsockname()[1]}"
        assert f"no server answers at http://{url}" in one_line(parkade("chat", "--url", url, stdin="hi"), 1)


def test_chat_remembers_the_conversation_until_it_is_cleared(scripted):
    with terminal("chat", "--url", scripted.url) as (process, type_until):
        type_until("", "\n> ")
        for keys in ("hi\n", "hi\n", "/clear\n", "hi\n"):
            assert ("END!b" in type_until(keys, "\n> ")) == (keys == "hi\n")
        assert "/clear" in type_until("/help\n", "\n> ")
        assert "not a command" in type_until("/claer\n", "\n> ")
        type_until("/exit\n", "exit")
        assert process.wait(30) == 0
    scripted.settle()
    first, second, third = (record["prompt_tokens"] for record in scripted.trace("admit")[-3:])
    assert first == third < second


def test_ctrl_c_stops_an_answer_but_not_the_chat(endless_model):
    with (
        serve(endless_model, "--threads", 1, "--top-k", 1) as server,
        terminal("chat", "--url", server.url) as (process, type_until),
    ):
        type_until("", "\n> ")
        type_until("hi\n", "hi")
        [request] = eventually(lambda: server.status()["live"])
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in type_until("", "[stopped]")
        assert server.path(request["request_id"])[-1] == "CANCELLED"
        assert process.poll() is None


def test_bench_against_a_running_server(tiny):
    result = parkade("bench", "--url", tiny.url, *SMALL_BENCH, "--json")
    report = json.loads(result.stdout)
    assert report.pop("model") == "tiny"
    sizes = {name: (speed["tokens"], speed["clients"], len(speed["runs"])) for name, speed in report.items()}
    assert sizes == {"prefill": (40, 1, 3), "decode": (300, 1, 3), "concurrent": (300, 2, 3)}
    assert all(speed["tokens_per_s"] == statistics.median(speed["runs"]) > 0 for speed in report.values())
    assert "--threads cannot apply" in one_line(parkade("bench", "--url", tiny.url, "--threads", 1), 2)


def test_bench_starts_a_server_of_its_own(tiny_model):
    result = parkade("bench", tiny_model, "-a", "[b]garage", "-t", 1, *SMALL_BENCH, "--repeats", 1)
    assert result.returncode == 0, result.stderr
    assert all(word in result.stdout for word in ("[b]garage", "prefill", "decode", "concurrent"))
    assert "missing.gguf: no such file" in one_line(parkade("bench", "missing.gguf"), 1)


def test_bench_compares_with_llama_bench_and_reports_one_that_fails(tiny_model, tmp_path):
    tests = [{"n_prompt": 40, "n_gen": 0, "avg_ts": 7}, {"n_prompt": 0, "n_gen": 300, "avg_ts": 3}]
    output, program = json.dumps([each | {"n_threads": 1} for each in tests]), tmp_path / "llama-bench"
    program.write_text(f'#!/bin/sh\necho "$@" >> "$0.calls"\necho \'{output}\'')
    program.chmod(0o755)
    peers = ["--llama-bench", program, "--llama-bench", "broken=false"]
    result = parkade("bench", tiny_model, "-t", 1, *SMALL_BENCH, "--repeats", 2, *peers, "--json")
    assert (result.returncode, result.stderr) == (1, "parkade: broken failed: exit status 1\n")
    report = json.loads(result.stdout)
    assert list(report) == ["model", "prefill", "decode", "concurrent", "peers"]
    theirs = {name: (speed["tokens"], speed["runs"]) for name, speed in report["peers"]["llama-bench"].items()}
    assert theirs == {"prefill": (40, [7, 7]), "decode": (300, [3, 3])}
    call = f"-fa 0,1 -m {tiny_model} -t 1 -p 40 -n 300 -ngl 0 -r 1 -o json\n"
    assert (tmp_path / "llama-bench.calls").read_text() == 2 * call
    assert "needs a MODEL" in one_line(parkade("bench", *peers), 2)


def test_only_the_span_in_which_all_clients_decode_counts():
    early = [0, 0.1, 0.2, 0.3, 1, 1.5, 2, 2.5, 3]
    late = [1.01, 1.51, 2.01, 2.51, 3.01, 3.1, 3.2, 3.3]
    assert steady_speed([early, late]) == pytest.approx(4)
    with pytest.raises(CommandError, match="never all decoding at once"):
        steady_speed([[0, 1, 2], [3, 4, 5]])


def test_a_log_that_no_one_reads_any_more_ends_no_answer(tiny_model):
    command = [*PARKADE, "serve", str(tiny_model), "--port", "0", "--log-format", "json"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        try:
            url = next(record["url"] for record in map(json.loads, process.stderr) if record["event"] == "ready")
            process.stderr.close()
            assert httpx.post(
                f"{url}/v1/completions", json={"prompt": "a", "max_tokens": 4}, trust_env=False
            ).is_success
        finally:
            process.kill()
