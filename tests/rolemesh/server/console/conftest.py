import pytest

from tests.rolemesh.server.console.chromium import chromium, sign_in
from tests.rolemesh.server.console.served_console import WRITE, serve_console


@pytest.fixture(scope="module")
def console(tmp_path_factory):
    with serve_console(tmp_path_factory.mktemp("console")) as opened:
        yield opened


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser, console):
    """Signed in. No script may fail, and nothing may break the Content-Security-Policy."""
    with browser.new_context(base_url=console.url) as context:
        page, complaints = context.new_page(), []
        sign_in(page, console.url, WRITE)
        page.on("pageerror", complaints.append)
        page.on("console", lambda message: "Content Security" in message.text and complaints.append(message.text))
        yield page
        assert complaints == []
