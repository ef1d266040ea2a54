"""The system's Chromium, headless, with a record of all that a page complains of or asks for."""

import shutil
from contextlib import closing, contextmanager

import pytest

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def chromium():
    if not (program := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("there is no chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        arguments = [*_QUIET, "--no-first-run", "--disable-sync"]
        with closing(playwright.chromium.launch(executable_path=program, args=arguments)) as browser:
            yield browser


@contextmanager
def opened(browser, path, width=1200, **options):
    """The page at `path`. It must log no error or warning, and request nothing but itself."""
    faults, requests = [], []
    with closing(browser.new_page(viewport={"width": width, "height": 900}, **options)) as page:
        page.set_default_timeout(90_000)
        page.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        yield page
    assert (faults, requests) == ([], [path.as_uri()])
