"""The two pages, in a real browser."""

import json
import shutil
import subprocess
import threading

import pytest

from tests.support.models import SMOL, edit_json, write_tiny
from tests.support.server import ROOT, Server, environment, free_port
from tests.upstreams.upstream import HANG, MockUpstream, Status, answer, openai_stream, piece, relay

pytestmark = pytest.mark.slow

KEY = "sk-page"
NAME = "<img src=x onerror=alert(1)>'s"
MARKUP = "<b>bold</b><script>alert(1)</script>"
PHONE = {"width": 375, "height": 667}
LINES = "A line.\n" * 60


@pytest.fixture(scope="module")
def site():
    also = "--also", "sentence-transformers/all-MiniLM-L6-v2"
    tag = '{"max_tokens": 4, "logit_bias": {"44": 100}}'  # That token is "<".
    flags = "--served-model-name", NAME, "--sampling-defaults", tag, "--root-path", "/api"
    with Server(SMOL, *flags, *also, key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def upstream():
    """It lets a test hold a stream at a chosen token, which a real model would run past."""
    with MockUpstream() as upstream:
        yield upstream
        upstream.shutdown()


@pytest.fixture(scope="module")
def relayed(upstream):
    with relay("large", upstream.url) as server:
        yield server


@pytest.fixture(scope="module")
def every_kind(upstream, tmp_path_factory):
    base = write_tiny(tmp_path_factory.mktemp("base"))
    (base / "chat_template.jinja").unlink(missing_ok=True)
    edit_json(base / "tokenizer_config.json", chat_template=None)
    far = {"model": "large", "base-url": upstream.url}
    others = {
        "chat": {"model": SMOL},
        "embedder": {"model": "sentence-transformers/all-MiniLM-L6-v2"},
        "reranker": {"model": "cross-encoder/ms-marco-MiniLM-L6-v2"},
        "speech": {"model": "openai/whisper-tiny"},
        "remote": {"engine": "remote", **far},
        "anthropic": {"engine": "anthropic", **far},
    }
    flags = ["--served-model-name", "base"]
    for name, entry in others.items():
        flags += ["--also", json.dumps({"served-model-name": name, **entry})]
    with Server(base, *flags, key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    names = "chromium", "chromium-browser", "google-chrome"
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("Chromium is not on PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=quiet)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """Anything fetched from elsewhere, and any error or dialog, fails the test."""
    faults, own = [], ("http://127.0.0.1:", "data:")
    page = browser.new_page(permissions=["clipboard-read", "clipboard-write"])
    page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    yield page
    page.close()
    assert faults == []


def unlock(page, key=KEY):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Unlock").click()


def button(page, name):
    return page.get_by_role("button", name=name)


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def wait_for_the_end(page):
    button(page, "Send").wait_for()


def focused(page):
    return page.evaluate("document.activeElement.id")


def is_in_view(locator):
    """Say whether all of an element shows, within the window and any pane that scrolls."""
    ratio = """(node) => new Promise((done) =>
        new IntersectionObserver(([seen]) => done(seen.intersectionRatio)).observe(node))"""
    return locator.evaluate(ratio) > 0.99


def try_out(page, method, path):
    """Open a route in the API reference, and return its part of the page."""
    route = page.locator(f'.opblock-{method}:has([data-path="{path}"])')
    route.locator(".opblock-summary-control").click()
    button(route, "Try it out").click()
    return route


def execute(route):
    with route.page.expect_response(lambda reply: reply.request.resource_type == "fetch") as sent:
        button(route, "Execute").click()
    sent.value.finished()
    return sent.value


def in_shell(command, **variables):
    env = environment(**variables)
    return subprocess.run(["sh", "-c", command], env=env, capture_output=True, text=True)


def test_home_asks_for_the_key_and_its_commands_work(site, page):
    page.goto(site.url)
    unlock(page, "wrong")
    page.get_by_text("That key is not accepted.").wait_for()
    unlock(page)
    page.get_by_role("heading", name=NAME).wait_for()
    assert page.get_by_text("export ENDTURN_API_KEY=").is_visible()
    for card, words in zip(page.locator("article").all(), ("choices", "embedding"), strict=True):
        card.get_by_role("button", name="Copy").click()
        card.get_by_text("Copied").wait_for()
        command = page.evaluate("navigator.clipboard.readText()")
        unset = in_shell(command)
        assert "ENDTURN_API_KEY: set it to your API key first" in unset.stderr
        assert unset.stdout == ""
        run = in_shell(command, ENDTURN_API_KEY=KEY)
        assert (f'"{words}"' in run.stdout, KEY in command) == (True, False)


def test_chat_shows_its_explanation_and_text_stays_text(site, page):
    page.goto(site.url)
    unlock(page)
    for turn in range(2):
        page.get_by_label("Message").fill(MARKUP)
        page.keyboard.press("Enter")
        page.locator(".answer").nth(turn).get_by_text("<<<<").wait_for()
        page.get_by_role("button", name="Send").wait_for()
    explanation = page.locator("#explanation").inner_text()
    assert f"{MARKUP}<|im_end|>\n<|im_start|>assistant\n<<<<" in explanation
    assert "max_tokens = 4 (operator)" in explanation
    assert page.locator(".ending").all_inner_texts() == ["Cut off at the token limit."] * 2
    assert page.locator("main b, main script, main img").count() == 0


def test_api_reference_works_with_no_network(site, page):
    page.goto(f"{site.url}/docs")
    unlock(page)
    page.get_by_role("button", name="get /version", exact=False).first.click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    assert '"engine"' in page.locator(".live-responses-table").inner_text()


def test_every_prefilled_request_is_short_and_works(every_kind, page, tmp_path):
    line = {"custom_id": "a", "body": {"model": "chat", "messages": []}}
    (lines := tmp_path / "requests.jsonl").write_text(json.dumps(line))
    recording = ROOT / "tests/backends/speech/en.ogg"
    paths = every_kind.http.get("/openapi.json").json()["paths"]
    posts = [path for path in paths if "requestBody" in paths[path].get("post", {})]
    page.goto(f"{every_kind.url}/docs")
    unlock(page)
    replies = {}
    for path in posts:
        route = try_out(page, "post", path)
        if "multipart/form-data" in paths[path]["post"]["requestBody"]["content"]:
            file = lines if path == "/v1/files" else recording
            route.locator("[type=file]").set_input_files(file)
        else:
            text = route.locator("textarea").input_value()
            assert len(text.splitlines()) <= 10, path
            if path == "/v1/batches":  # The page says to put in the id of an upload.
                file_id = replies["/v1/files"]["id"]
                route.locator("textarea").fill(text.replace("file-...", file_id))
        if "lora" in path:
            assert "No model on this server can answer" in route.inner_text()
        else:
            reply = execute(route)
            assert (reply.status, reply.header_value("x-endturn-ignored")) == (200, None), path
            replies[path] = reply.json()
        route.locator(".opblock-summary-control").click()
    assert replies["/v1/chat/completions"]["choices"][0]["finish_reason"] == "stop"
    assert replies["/v1/rerank"]["model"] == "reranker"
    assert "to meet our friends" in replies["/v1/audio/transcriptions"]["text"]


def test_a_route_has_an_example_for_exactly_the_models_that_answer_it(every_kind):
    names = [model.id for model in every_kind.client.models.list()]
    offered = set()
    for path, operations in every_kind.http.get("/openapi.json").json()["paths"].items():
        content = operations.get("post", {}).get("requestBody", {}).get("content", {})
        if examples := content.get("application/json", {}).get("examples"):
            offered |= examples.keys()
            first, *_ = examples.values()
            for name in names:
                body = (
                    examples[name]["value"]
                    if name in examples
                    else first["value"] | {"model": name}
                )
                reply = every_kind.http.post(path, json=body)
                assert reply.status_code == (200 if name in examples else 400), (path, name)
    assert offered == set(names) - {"speech"}


def test_reference_sends_the_example_of_the_chosen_model(every_kind, page):
    page.goto(f"{every_kind.url}/docs")
    unlock(page)
    route = try_out(page, "post", "/v1/chat/completions")
    route.locator(".examples-select select").select_option("remote")
    assert execute(route).json()["model"] == "remote"


@pytest.mark.parametrize("size", [{"width": 1280, "height": 720}, PHONE], ids=["desktop", "phone"])
def test_killed_server_gives_a_notice_in_view_and_the_message_is_kept(upstream, page, size):
    page.set_viewport_size(size)
    with relay("large", upstream.url) as server:
        upstream.will(answer("chat/completions", LINES), [piece(content="Half of"), HANG])
        page.goto(server.url)
        send(page, "First")
        wait_for_the_end(page)
        send(page, "Second")
        page.get_by_text("Half of").wait_for()
        assert page.locator("#turns").evaluate("(pane) => pane.scrollTop") > 0
        server.process.kill()
        server.process.wait()
    for words in ("The connection to the server was lost", "Cannot reach the server"):
        notice = page.get_by_role("alert").filter(has_text=words)
        notice.wait_for()
        wait_for_the_end(page)
        assert is_in_view(notice)
        assert is_in_view(page.get_by_text("Cut off by an error."))
        assert page.get_by_label("Message").input_value() == "Second"
        assert page.locator(".user").all_inner_texts() == ["First", "Second"]
        page.keyboard.press("Enter")


@pytest.mark.parametrize("path", ["", "/docs"])
def test_server_that_is_down_is_told_from_one_with_another_key(upstream, page, path):
    def serve(key):
        return relay("large", upstream.url, "--port", port, "--api-key", key)

    port = free_port()
    with serve(KEY) as server:
        page.goto(server.url + path)
        page.get_by_label("API key").wait_for()
    unlock(page)
    page.get_by_text("Cannot reach the server").wait_for()
    with serve(KEY):
        unlock(page)
        page.get_by_label("API key").wait_for(state="hidden")
    with serve("another-key"):
        if path:
            execute(route := try_out(page, "get", "/version"))
        else:
            send(page, "Hi")
        page.get_by_text("The server now needs another API key.").wait_for()
        assert (focused(page), is_in_view(page.get_by_label("API key"))) == ("key", True)
        unlock(page, "another-key")
        page.get_by_label("API key").wait_for(state="hidden")
        if path:
            assert execute(route).status == 200
        else:
            page.keyboard.press("Enter")
            page.locator(".answer").get_by_text("Hello").wait_for()
            assert upstream.body["messages"] == [{"role": "user", "content": "Hi"}]


def test_double_click_sends_once_and_stop_marks_the_answer(relayed, upstream, page):
    upstream.will([piece(content="Half of"), HANG])
    before = len(upstream.received)
    page.goto(relayed.url)
    page.get_by_label("Message").fill("Hi")
    button(page, "Send").dblclick()
    page.get_by_text("Half of").wait_for()
    assert (len(upstream.received) - before, focused(page)) == (1, "message")
    button(page, "Stop").press("Enter")
    page.get_by_text("Stopped.").wait_for()
    assert (upstream.received[-1].abandoned.wait(30), focused(page)) == (True, "message")
    send(page, "Go on")
    wait_for_the_end(page)
    assert [each["content"] for each in upstream.body["messages"]] == ["Hi", "Half of", "Go on"]


def test_clear_resets_both_panes_even_during_a_stream(relayed, upstream, page):
    upstream.will(answer("chat/completions"), [piece(content="Half of"), HANG])
    page.goto(relayed.url)
    wait_for_the_end(page)
    empty = page.locator("#chat").inner_text()
    send(page, "First")
    wait_for_the_end(page)
    send(page, "Second")
    page.get_by_text("Half of").wait_for()
    button(page, "Clear").click()
    wait_for_the_end(page)
    assert page.locator("#chat").inner_text() == empty
    assert (page.get_by_label("Message").input_value(), focused(page)) == ("", "message")
    send(page, "Third")
    wait_for_the_end(page)
    assert upstream.body["messages"] == [{"role": "user", "content": "Third"}]


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (Status(400, MARKUP), MARKUP),
        (openai_stream(piece("length", reasoning="Hmm")), "Cut off at the token limit. This turn"),
    ],
    ids=["refused", "only reasoning"],
)
def test_message_without_an_answer_goes_back_in_the_box(relayed, upstream, page, reply, words):
    upstream.will(reply)
    page.goto(relayed.url)
    send(page, "Hi")
    wait_for_the_end(page)
    assert words in page.locator("#chat").inner_text()
    page.keyboard.press("Enter")
    page.locator(".answer").get_by_text("Hello").wait_for()
    assert upstream.body["messages"] == [{"role": "user", "content": "Hi"}]
    assert page.locator("#notice").inner_text() == ""


def test_pane_follows_a_stream_unless_the_reader_has_scrolled_up(relayed, upstream, page):
    go_on, go_on_again = threading.Event(), threading.Event()
    first, second, third = (piece(content=f"{LINES}Part {n}.") for n in (1, 2, 3))
    upstream.will(openai_stream(first, go_on, second, go_on_again, third, piece("stop")))
    page.goto(relayed.url)
    pane = page.locator("#turns")
    hidden_below = "(pane) => pane.scrollHeight - pane.scrollTop - pane.clientHeight"
    send(page, "Hi")
    pane.get_by_text("Part 1.").wait_for()
    assert pane.evaluate(hidden_below) < 2
    pane.evaluate("(pane) => pane.scrollTo(0, 100)")
    go_on.set()
    pane.get_by_text("Part 2.").wait_for()
    assert pane.evaluate("(pane) => pane.scrollTop") == 100
    pane.evaluate("(pane) => pane.scrollTo(0, pane.scrollHeight)")
    go_on_again.set()
    pane.get_by_text("Part 3.").wait_for()
    assert pane.evaluate(hidden_below) < 2


def test_on_a_phone_the_answer_is_next_to_the_message_box(relayed, page):
    page.set_viewport_size(PHONE)
    page.goto(relayed.url)
    send(page, "Hi")
    wait_for_the_end(page)
    parts = page.locator(".answer"), page.get_by_label("Message"), page.locator("#explanation")
    tops = [part.bounding_box()["y"] for part in parts]
    assert tops == sorted(tops)
    assert (is_in_view(parts[0]), is_in_view(parts[1])) == (True, True)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
