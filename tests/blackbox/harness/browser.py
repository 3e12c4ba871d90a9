"""Debian's Chromium, driven by Playwright. The lab has neither, so only `chromium` imports it."""

import contextlib
from urllib.parse import urlsplit

from . import tier

RECORD_VIOLATIONS = """
    addEventListener("securitypolicyviolation", (event) => violated(event.violatedDirective))
"""


@contextlib.contextmanager
def chromium(home):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path="/usr/bin/chromium",
            # Its own background lookups would show in the suite's resolvers.
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu"],
            env=tier.environment(home),
        )
        with contextlib.closing(browser):
            yield browser


class Console:
    """A tab with a profile of its own. `faults` has all that it did which no page of ours may."""

    def __init__(self, browser, api, **options):
        self.api = api
        self.faults = []
        options = {"viewport": {"width": 1280, "height": 800}} | options
        self.context = browser.new_context(**options)
        self.context.set_default_timeout(1000 * tier.PATIENCE / 2)
        self.context.expose_function("violated", lambda rule: self.faults.append(f"CSP: {rule}"))
        self.context.add_init_script(RECORD_VIOLATIONS)
        self.page = self.context.new_page()
        self.page.on("pageerror", lambda error: self.faults.append(f"error: {error.stack}"))
        self.page.on("request", lambda request: self._check(request.url))
        self.page.on("websocket", lambda socket: self._check(socket.url))
        self._keys = set()

    def _check(self, url):
        if urlsplit(url.removeprefix("blob:")).netloc != urlsplit(self.api.url).netloc:
            self.faults.append(f"a request to {url}")
        if any(key in url for key in self._keys):
            self.faults.append("a key in a URL")

    def go(self, place=""):
        self.page.goto(f"{self.api.url}/console#/{place}")

    def offer(self, key):
        self._keys.add(key)
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")

    def sign_in(self, place="", key=None):
        self.go(place)
        self.offer(key or self.api.key)
        self.button("Sign out").wait_for()

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def follow(self, name):
        self.page.get_by_role("link", name=name, exact=True).click()

    def confirm(self, name):
        dialog = self.page.get_by_role("dialog")
        dialog.get_by_role("button", name=name, exact=True).click()
        dialog.wait_for(state="detached")

    def sees(self, selector, *texts):
        """Waits for an element that has all these texts."""
        found = self.page.locator(selector)
        for text in texts:
            found = found.filter(has_text=text)
        found.first.wait_for()
        return found.first

    def download(self, name):
        """The contents of what the button with this name saves."""
        with self.page.expect_download() as started:
            self.button(name).click()
        return started.value.path().read_bytes()

    def type(self, line):
        self.page.keyboard.type(f"{line}\n")
