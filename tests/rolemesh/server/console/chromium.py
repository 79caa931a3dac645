"""Debian's Chromium, driven by Playwright."""

from contextlib import contextmanager

from tests.support.external import program

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=_QUIET)


def sign_in(page, url, token):
    page.goto(url)
    page.get_by_label("Token").fill(token)
    page.get_by_label("Your name").fill("support")
    page.get_by_role("button", name="Sign in").click()
    page.get_by_role("button", name="Sign out").wait_for()
