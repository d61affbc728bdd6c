"""The page in headless Chromium."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

QUIET_BROWSER = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
ENDLESS = {"prompt": "a", "ignore_eos": True, "stream": True, "n": 20}

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET_BROWSER)


@pytest.fixture
def page(browser):
    """Fails the test on a script error, a breach of the policy, or a call to anywhere but loopback."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda call: call.url.startswith("http://127.0.0.1:") or faults.append(call.url))
        yield page
    assert not faults


def say(page, text):
    page.fill("#message", text)
    page.press("#message", "Enter")
    return page.locator(".turn.assistant").last


def test_it_asks_for_the_key_and_then_chats_in_plain_text(page, locked):
    page.goto(locked.url)
    for key, prompt in [("guess", "until this tab is closed"), ("sesame", "That key is wrong")]:
        expect(page.locator("#unlock[open]")).to_contain_text(prompt)
        page.fill("#key", key)
        page.press("#key", "Enter")
    expect(page.locator("#model")).to_have_text("<b>bold</b>")

    expect(say(page, "<i>one</i>").locator(".note")).to_contain_text("4 tokens")
    with page.expect_request("**/chat/completions") as sent:
        expect(say(page, "two").locator(".note")).to_contain_text("4 tokens")
    answer = "<img src=x onerror=alert(1)>\n🦜"
    assert [turn["content"] for turn in sent.value.post_data_json["messages"]] == ["<i>one</i>", answer, "two"]
    assert page.locator(".turn .content").all_text_contents() == ["<i>one</i>", answer, "two", answer]
    assert page.locator("#turns img, #turns i").count() == 0
    assert "TrustedHTML" in page.evaluate("try { document.body.innerHTML = 'x' } catch (error) { error.message }")


def test_it_shows_memory_requests_and_decisions_as_they_happen(page, tight):
    page.goto(tight.url)
    expect(page.locator(".ledger")).to_contain_text("of 5.0 MiB")
    with tight.http.stream("POST", "/v1/completions", json=ENDLESS) as stream:
        row = page.locator(f'.request[data-key="{stream.headers["x-request-id"]}/0"]')
        expect(row.locator(".state")).to_have_text("DECODING")
        expect(page.locator('.bar [data-key="kv"]')).to_be_visible()
        expect(page.locator("#speed")).not_to_have_text("0")
        states = row.locator(".segment").evaluate_all("all => all.map(segment => segment.dataset.colour)")
        assert states == ["IDLE", "PARKED", "PREFILL", "DECODING"]
    expect(page.locator(".request .state")).to_have_text(["CANCELLED"] * 3)

    tight.complete([8, 7, 9] * 1000, max_tokens=1)
    expect(page.locator('.decision[data-colour="clamp"]').first).to_contain_text(re.compile(r"chunk tokens \S+ → \d"))
    expect(say(page, "x" * 50_000).locator(".note")).to_contain_text("The longest prompt that fits")
    expect(page.locator(".decision").first).to_contain_text(re.compile("never fits.*raise --memory"))


def test_reasoning_is_set_apart_and_a_broken_stream_says_so(page, tight):
    deltas = [{"reasoning_content": "Hm"}, {"reasoning_content": "m."}, {"content": "Yes"}]
    body = "".join(f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n" for delta in deltas)
    page.route("**/chat/completions", lambda route: route.fulfill(body=body))
    page.goto(tight.url)
    turn = say(page, "Well?")
    expect(turn.locator("p")).to_have_text(["Hmm.", "Yes", "The server hung up before the answer was whole."])
    expect(turn.locator(".reasoning")).to_be_visible()
    page.click("#clear")
    expect(page.locator(".turn")).to_have_count(0)


def test_names_that_it_has_never_seen_are_shown_too(page, tight):
    status = tight.status()
    status["memory"][0]["items"]["<novel>"] = 2**20
    status["models"].append({"name": "x", "role": "helper", "resident": False})
    event = {"event": "tidy_up", "number": 1, "unix_s": 1, "cause": "<b>", "freed_bytes": 2048}
    page.route("**/status", lambda route: route.fulfill(json=status))
    page.route("**/trace?after=0", lambda route: route.fulfill(json={"events": [event], "last": 1, "unix_s": 1}))
    page.route("**/trace?after=1", lambda route: route.fulfill(json={"events": [], "last": 1, "unix_s": 1}))
    page.goto(tight.url)
    expect(page.locator(".legend")).to_contain_text("<novel> 1.0 MiB")
    expect(page.locator("#models")).to_contain_text("helper parked")
    expect(page.locator(".decision span")).to_have_text(["tidy up", "<b> · 2 KiB freed"])
