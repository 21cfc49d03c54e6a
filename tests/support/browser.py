"""A page in headless Chromium, which may ask for nothing else."""

import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright


@contextmanager
def opened(place):
    """The page of a file or of a server's address, and a list that gets each dialog, error and other request."""
    is_file = isinstance(place, Path)
    address = place.as_uri() if is_file else place
    own = ("data:", "blob:", address if is_file else address.partition("?")[0])
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert program, "Install Chromium: make browser"
    with sync_playwright() as driver, driver.chromium.launch(executable_path=program) as browser:
        page, surprises = browser.new_context(offline=is_file).new_page(), []
        for event in ("dialog", "console", "pageerror"):
            page.on(event, lambda each: surprises.append(each))
        page.on("request", lambda each: each.url.startswith(own) or surprises.append(each.url))
        page.goto(address)
        yield page, surprises
