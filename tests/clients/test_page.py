"""The page at /, in headless Chromium, against real servers."""

import json
import os
import shutil
import signal
import subprocess
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from app.hub import pull
from tests.support.harness import clean_environment, serving, wait_until
from tests.support.scripts import COUNT, SAYS, THOUGHT, TOOLS, size

KEY = "sk-page"
QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
NO_LOOKUPS = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*QUIET.split(), NO_LOOKUPS])


@pytest.fixture
def tab(browser):
    """Fails the test at a script error, a breach of the content policy, an alert or a request to another host."""
    faults = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        tab = context.new_page()
        tab.on("pageerror", lambda error: faults.append(error))
        tab.on("dialog", lambda dialog: (faults.append(dialog), dialog.dismiss()))
        tab.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        tab.on("request", lambda request: urlsplit(request.url).hostname != "127.0.0.1" and faults.append(request))
        yield tab
    assert faults == []


@pytest.fixture
def page(tab, puppet):
    tab.goto(puppet.url)
    return tab


@pytest.fixture(scope="module")
def locked(puppet_path):
    with serving(puppet_path, "--threads", 1, env={"LASTWORD_API_KEY": KEY}, key=KEY) as server:
        yield server


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()
    return page.locator(".reply").last


def ask(page, text):
    reply = send(page, text)
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply


def sent_by(page, action):
    with page.expect_request("**/chat/completions") as sent:
        action()
    return sent.value.post_data_json


def log_in(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Continue").click()


def test_a_reply_shows_its_text_ending_and_counts_with_reasoning_folded(page):
    reply = ask(page, "Say cuethink")
    expect(reply.locator(".content")).to_have_text(COUNT)
    expect(reply.locator(".ending")).to_have_text("Finished its turn")
    assert reply.locator(".speed").inner_text().startswith(f"{size(SAYS['cuethink'])} tokens · ")
    expect(reply.get_by_text(THOUGHT)).to_be_hidden()
    reply.locator("summary").click()
    expect(reply.get_by_text(THOUGHT)).to_be_visible()


def test_the_conversation_carries_on_until_a_new_chat(page):
    page.get_by_label("System prompt").fill("Be brief.")
    assert ask(page, "Say cueutf").locator(".content").inner_text() == "Tea: 茶 🍵 déjà vu"
    turns = sent_by(page, lambda: ask(page, "Say cueplain"))["messages"]
    assert [turn["content"] for turn in turns] == ["Be brief.", "Say cueutf", "Tea: 茶 🍵 déjà vu", "Say cueplain"]
    page.get_by_role("button", name="New chat").click()
    expect(page.locator(".reply")).to_have_count(0)
    assert len(sent_by(page, lambda: ask(page, "Say cueplain"))["messages"]) == 2


@pytest.mark.parametrize(
    ("cue", "label", "value", "content", "ending"),
    [
        ("cuedirect", "Max tokens", str(size("One two")), "One two", "Cut at max tokens"),
        ("cuedirect", "Stop strings", "never\n four", "One two three", 'Met the stop string " four"'),
        ("cuedirect", "Max seconds", "0", "", "Cut at the time limit"),
    ],
)
def test_the_controls_end_a_reply_and_it_says_why(page, cue, label, value, content, ending):
    page.get_by_label(label).fill(value)
    reply = ask(page, f"Say {cue}")
    assert (reply.locator(".content").text_content(), reply.locator(".ending").text_content()) == (content, ending)


def test_reasoning_budgets_reach_the_request_even_at_zero(page):
    page.get_by_label("Thinking budget").fill("0")
    page.get_by_label("Answer reserve").fill("7")
    request = sent_by(page, lambda: ask(page, "Say cuethink"))
    assert (request["thinking_budget_tokens"], request["answer_reserve_tokens"]) == (0, 7)
    expect(page.locator(".reasoning")).to_be_hidden()


def test_tool_calls_are_shown_and_their_results_go_back(page):
    page.get_by_label("Tools").fill(json.dumps(TOOLS))
    reply = ask(page, "Say cuecalls")
    expect(reply.locator("code")).to_have_text(['weather {"city": "Oslo", "days": 3}', "clock {}"])
    expect(reply.locator(".ending")).to_have_text("Called a tool")

    def answer():
        reply.locator("input").first.fill("Snow")
        page.keyboard.press("Enter")
        page.keyboard.type("Noon")
        page.keyboard.press("Enter")

    _, assistant, *results = sent_by(page, answer)["messages"]
    ids = [call["id"] for call in assistant["tool_calls"]]
    assert [(turn["tool_call_id"], turn["content"]) for turn in results] == [(ids[0], "Snow"), (ids[1], "Noon")]
    expect(page.locator(".reply").nth(1).locator(".ending")).to_be_visible()


def test_markup_stays_text(page):
    markup = SAYS["cuemarkup"].removesuffix("<|im_end|>")
    assert ask(page, "<b>Say</b> cuemarkup").locator(".content").inner_text() == markup
    expect(page.locator("#chat").locator("img, script, b")).to_have_count(0)


def test_a_mistake_is_explained_and_the_message_is_kept(page):
    page.get_by_label("Tools").fill("[oops")
    send(page, "Say cueplain")
    assert page.get_by_label("Tools").evaluate("field => field.validationMessage").startswith("This is not JSON")
    page.get_by_label("Tools").fill("[{}]")
    expect(ask(page, "Say cueplain").locator(".error")).to_contain_text("tools[0].function")
    expect(page.get_by_label("Message")).to_have_value("Say cueplain")
    page.get_by_role("button", name="Use an example tool").click()
    assert len(sent_by(page, lambda: ask(page, "Say cueplain"))["messages"]) == 1
    expect(page.locator(".reply").last.locator(".content")).to_have_text(COUNT)


def test_text_streams_and_the_worker_shows_as_busy_until_stop(tab, smol):
    tab.goto(smol.url)
    # The model would otherwise decide how long there is to look.
    tab.route(
        "**/completions", lambda route: route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})
    )
    tab.get_by_label("Max tokens").fill("")
    reply = send(tab, "Tell a story.")
    expect(reply.locator(".content")).not_to_be_empty()
    expect(tab.locator(".queue")).to_have_text("1 running · 0 waiting")
    tab.get_by_role("button", name="Stop").click()
    expect(reply.locator(".ending")).to_have_text("Stopped by you")
    expect(tab.locator(".queue")).to_have_text("0 running · 0 waiting")
    tab.get_by_label("Max tokens").fill("12")
    expect(ask(tab, "Go on.").locator(".speed")).to_contain_text("tokens/s")


def test_the_key_is_asked_for_and_kept_and_the_curl_line_works_without_holding_it(tab, locked):
    tab.goto(locked.url)
    log_in(tab, "wrong")
    expect(tab.get_by_role("dialog")).to_contain_text("The API key is wrong.")
    log_in(tab, KEY)
    tab.reload()
    reply = ask(tab, 'It\'s `$(exit)` \\ "here". Say cueplain')
    reply.get_by_role("button", name="Copy as curl").click()
    expect(reply.get_by_role("button")).to_have_text("Copied")
    line = tab.evaluate("navigator.clipboard.readText()")
    assert KEY not in line
    output = subprocess.check_output(["sh", "-c", line], env=clean_environment({"LASTWORD_API_KEY": KEY}))
    answer = json.loads(output)
    assert answer["choices"][0]["message"]["content"] == COUNT
    assert f" of {answer['usage']['prompt_tokens']} prompt tokens" in reply.locator(".speed").inner_text()


def test_a_replaced_worker_shows(tab, locked):
    tab.goto(locked.url)
    log_in(tab, KEY)
    expect(tab.locator(".worker")).to_contain_text("1 CPU thread · context of 4,096 tokens")
    os.kill(locked.workers()[0]["pid"], signal.SIGKILL)
    expect(tab.locator(".worker")).to_contain_text("1 restart")
    wait_until(lambda: locked.get("/ready").ok)


def test_a_server_without_a_chat_model_says_so_and_so_does_one_that_is_gone(tab):
    with serving(pull("sentence-transformers/all-MiniLM-L6-v2"), "--threads", 1) as server:
        tab.goto(server.url)
        expect(tab.get_by_text("This server has no chat model.")).to_be_visible()
        expect(tab.get_by_label("Message")).to_be_disabled()
    expect(tab.get_by_text("The server cannot be reached.")).to_be_visible()


def test_it_works_under_a_sub_path(tab, puppet):
    def proxy(route):
        _, prefix, rest = route.request.url.partition("/team/llm/")
        if prefix:
            route.fulfill(response=route.fetch(url=f"{puppet.url}/{rest}"))
        else:
            route.abort()

    tab.route("**/*", proxy)
    tab.goto(f"{puppet.url}/team/llm/")
    reply = ask(tab, "Say cueplain")
    expect(reply.locator(".content")).to_have_text(COUNT)
    expect(reply.locator(".curl")).to_contain_text("/team/llm/v1/chat/completions")
    tab.unroute_all(behavior="ignoreErrors")


def test_it_fits_a_narrow_screen_and_follows_dark_mode(page):
    page.set_viewport_size({"width": 320, "height": 600})
    ask(page, "x" * 300 + " Say cuemarkup").get_by_role("button").click()
    assert page.evaluate("[document.documentElement, chat].map(box => box.scrollWidth)") == [320, 320]
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport()
    for scheme, paper in [("light", "rgb(253, 252, 250)"), ("dark", "rgb(23, 22, 20)")]:
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", paper)
