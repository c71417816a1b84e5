"""The two pages, in a real browser."""

import os
import shutil
import subprocess

import pytest

from tests.support.models import SMOL
from tests.support.server import Server

pytestmark = pytest.mark.slow

KEY = "sk-page"
NAME = "<img src=x onerror=alert(1)>'s"
MARKUP = "<b>bold</b><script>alert(1)</script>"


@pytest.fixture(scope="module")
def site():
    also = "--also", "sentence-transformers/all-MiniLM-L6-v2"
    tag = '{"max_tokens": 4, "logit_bias": {"44": 100}}'  # That token is "<".
    flags = "--served-model-name", NAME, "--sampling-defaults", tag, "--root-path", "/api"
    with Server(SMOL, *flags, *also, key=KEY) as server:
        yield server


@pytest.fixture
def page(site):
    """Anything fetched from elsewhere, and any error or dialog, fails the test."""
    from playwright.sync_api import sync_playwright

    names = "chromium", "chromium-browser", "google-chrome"
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("Chromium is not on PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    faults = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=quiet)
        page = browser.new_page(permissions=["clipboard-read", "clipboard-write"])
        origin = site.url.removesuffix("/api")
        page.on("request", lambda r: r.url.startswith((origin, "data:")) or faults.append(r.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        yield page
        browser.close()
    assert faults == []


def unlock(page, key=KEY):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Unlock").click()


def test_home_asks_for_the_key_and_its_commands_work(site, page):
    page.goto(site.url)
    unlock(page, "wrong")
    page.get_by_text("That key is not accepted.").wait_for()
    unlock(page)
    page.get_by_role("heading", name=NAME).wait_for()
    for card, words in zip(page.locator("article").all(), ("choices", "embedding"), strict=True):
        card.get_by_role("button", name="Copy").click()
        card.get_by_text("Copied").wait_for()
        command = page.evaluate("navigator.clipboard.readText()")
        env = os.environ | {"ENDTURN_API_KEY": KEY}
        run = subprocess.run(["sh", "-c", command], env=env, capture_output=True, text=True)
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
    assert page.locator("main b, main script, main img").count() == 0


def test_api_reference_works_with_no_network(site, page):
    page.goto(f"{site.url}/docs")
    unlock(page)
    page.get_by_role("button", name="get /version", exact=False).first.click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    assert '"engine"' in page.locator(".live-responses-table").inner_text()
