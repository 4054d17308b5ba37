"""Goes through the console as one person would who tries everything. It finds the pages and controls by itself.

So a new page or button is tried as every role, with no test of its own.
"""

import re
from collections import deque
from urllib.parse import parse_qs, urlsplit

TYPED = "7"  # It is a number and a text, and it is no host, user or key.
FIELDS = (
    "textarea, input:not([type=hidden], [type=checkbox], [type=radio], [type=submit], [type=file], [inert],"
    " [type=date], [type=month], [type=datetime-local])"
)
BUTTONS = "button, input[type=submit], a[data-dialog], a[href='#'], summary"
# These functions run in the page. A button's name leaves out the record that it is about.
DESCRIBE_FIELDS = """(fields) => fields.map((field) => [
    field.name,
    field.value,
    field.checkVisibility() && !field.disabled && !field.readOnly,
    field.required && !field.value,
    field.value.length === field.maxLength,
])"""
DESCRIBE_BUTTONS = """(elements) => elements.map((element) => ({
    name: element.matches("input") ? element.value : element.textContent.trim() || element.ariaLabel,
    isShared: Boolean(element.closest("#sidebar, #header, #notices, #connection")),
    sends: element.type === "submit" && Boolean(element.form) && !element.popoverTargetElement,
    asks: element.matches("[data-dialog], form[data-dialog] button:not([type])"),
    isHidden: !element.checkVisibility() && !element.closest("#selection"),
}))"""
AWAIT_FRAME = """async () => {
    if (!document.querySelector("#connection")) return "";
    const {feed} = await import(new URL("feed.js", document.querySelector("script[src$='console.js']").src));
    feed.restart();
    await new Promise((resolve) => {
        feed.addEventListener("frame", resolve);
        setInterval(() => feed.problem && resolve(), 50);
    });
    return document.querySelector("#connection span").textContent;
}"""


def shape(address, with_query=False):
    """An address without the ids and the values that tell one record from another."""
    parts = urlsplit(address)
    path = "/".join("*" if re.search(r"^\d+$|[-_].*\d|^[-_\w]{30,}$", part) else part for part in parts.path.split("/"))
    return f"{path}?{'&'.join(sorted(parse_qs(parts.query)))}" if with_query else path


class Crawler:
    """`faults` has what went wrong, and `done` what was tried. It takes one page, link and button of each shape."""

    def __init__(self, page):
        self.page, self.faults, self.done = page, [], set()
        self.pages = {shape(page.url): page.url}
        self._queue, self._presses = deque([page.url]), []
        page.on("response", lambda response: self._check(response, response.request.resource_type != "document"))
        page.on("dialog", lambda question: question.accept())

    def look(self, on_page=lambda: None):
        """Opens every page that links lead to. It changes nothing."""
        while self._queue:
            self.page.goto(self._queue.popleft())
            self._follow_links()
            on_page()
        return self

    def try_everything(self):
        """Whatever sends a form waits until all pages have been seen, since it may take away what they show."""
        self.look(self._use_page)
        for _, address, name in sorted(self._presses, key=lambda press: press[0]):
            if self.page.url != address or self.page.evaluate("window.wasUsed"):
                self.page.goto(address)
            self._send(name)
        return self

    def _is_new(self, *action):
        return action not in self.done and not self.done.add(action)

    def _check(self, response, must_exist=True):
        if response.status == 403 or response.status >= 500 or (must_exist and response.status == 404):
            self.faults.append(f"{response.status} from {response.url}, on {self.page.url}")

    def _follow_links(self):
        """Each link is fetched, and a page of a new shape is then opened too."""
        links = "links => links.map(link => [link.href, link.matches('[data-dialog]')])"
        for address, asks in self.page.eval_on_selector_all("a[href]:not([href^='#'], #connection a)", links):
            if not self._is_new("link", shape(address, with_query=True)):
                continue
            if urlsplit(address).netloc != urlsplit(self.page.url).netloc:
                self.faults.append(f"{self.page.url} links to another host")
                continue
            response = self.page.context.request.get(address)
            if not response.ok or "/login/" in response.url:
                self.faults.append(f"{response.status} from {response.url}, which {self.page.url} links to")
            elif not asks and "html" in response.headers["content-type"] and shape(response.url) not in self.pages:
                self.pages[shape(response.url)] = response.url
                self._queue.append(response.url)

    def _use_page(self):
        page, address = self.page, self.page.url
        if not page.locator("#content").count():  # The API viewer is a library's, and its buttons are API calls.
            return
        for place, button in enumerate(page.eval_on_selector_all(BUTTONS, DESCRIBE_BUTTONS)):
            where = "every page" if button["isShared"] else shape(address)
            if button["isHidden"] or not self._is_new("button", where, button["name"]):
                continue
            if button["sends"] or button["asks"]:
                order = 2 if button["name"] == "Log out" else button["asks"] or "delete" in address
                self._presses.append((order, address, button["name"]))
            elif (element := page.locator(BUTTONS).nth(place)).is_visible():
                element.click()
                page.keyboard.press("Escape")
        typed = self._type(page.locator("#content"))
        if problem := page.evaluate(AWAIT_FRAME):
            self.faults.append(f"{address} says: {problem}")
        self.faults += [f"An update of {address} undid typing" for field, text in typed if field.input_value() != text]
        page.evaluate("window.wasUsed = true")

    def _type(self, within, only_if_needed=False):
        """Returns each field that it has typed into, with its text."""
        fields, typed = within.locator(FIELDS), []
        for place, (name, before, is_usable, is_needed, is_full) in enumerate(fields.evaluate_all(DESCRIBE_FIELDS)):
            if is_usable and (is_needed or not only_if_needed):
                (field := fields.nth(place)).press("Delete" if is_full else TYPED)
                typed.append((field, text := field.input_value()))
                self.done.add(("field", shape(self.page.url), name))
                if text == before:
                    self.faults.append(f"The field {name} of {self.page.url} takes no keys")
        return typed

    def _send(self, name):
        """Presses a button if it is still offered, and then the one that confirms it."""
        page = self.page
        if (tick := page.locator("tbody .tick input").first).count():
            tick.check()
        names = [each["name"] for each in page.eval_on_selector_all(BUTTONS, DESCRIBE_BUTTONS)]
        if name not in names or not (button := page.locator(BUTTONS).nth(names.index(name))).is_visible():
            return
        self._type(page.locator("#content"), only_if_needed=True)
        self._press(button)
        for _ in range(2):
            question = page.locator(":is(dialog, #content:not(:has(.errorlist))) .question:has(form button)").last
            if question.count():
                self._type(question, only_if_needed=not page.locator("dialog[open]").count())
                self._press(question.locator("form button").first)
        if "/login/" in page.url and name != "Log out":
            self.faults.append(f"“{name}” signed them out")

    def _press(self, button):
        """A form that the browser refuses, or that a script takes over, leads nowhere."""
        leads_on = button.evaluate("""(button) => {
            window.wasUsed = true;
            window.pressed = document.querySelectorAll("dialog").length;
            const form = button.form;
            return !form || (form.id !== "playground" && (form.noValidate || form.checkValidity()));
        }""")
        button.click()
        if leads_on:
            self.page.wait_for_function("document.querySelectorAll('dialog').length !== window.pressed")
            self.page.wait_for_load_state()
