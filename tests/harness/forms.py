"""Fills in and sends a page's form, as a browser would."""

import html
import re
from html.parser import HTMLParser


class _Fields(HTMLParser):
    def __init__(self):
        super().__init__()
        self.values, self._open = {}, None

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        name, kind = given.get("name"), given.get("type")
        if "disabled" in given:
            self._open = None
        elif tag == "input" and name and kind != "submit" and (kind != "checkbox" or "checked" in given):
            self.values.setdefault(name, []).append(given.get("value") or "on" * (kind == "checkbox"))
        elif tag in ("textarea", "select"):
            self._open = tag, name
        elif tag == "option" and "selected" in given and self._open:
            self.values.setdefault(self._open[1], []).append(given["value"])

    def handle_data(self, data):
        if self._open and self._open[0] == "textarea":
            self.values[self._open[1]] = [data.removeprefix("\n").replace("\n", "\r\n")]

    def handle_endtag(self, tag):
        if tag in ("textarea", "select"):
            self._open = None


def send(browser, page, **edits):
    """Sends the page's last form that posts, with what it showed and these edits. Django's client will do too."""
    fields = _Fields()
    fields.feed(re.findall(r'<form[^>]* method="post".*?</form>', page.text, re.DOTALL)[-1])
    if hasattr(page, "wsgi_request"):
        return browser.post(page.wsgi_request.get_full_path(), fields.values | edits, follow=True)
    return browser.post(str(page.url), data=fields.values | edits)


def words(page):
    """The page's text, without markup."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.text)).split())
