"""People at a browser. They sign in through the form, press real keys, go back, open tabs and lose their connection."""

import socket
import threading
from contextlib import suppress

from playwright.sync_api import expect

from benchmarks.services import TIMEOUT
from tests.harness.site import PASSWORD

TEAM = "crew"
# Each role's user name. The team's admin and member belong to TEAM, and the ordinary user to nothing.
ROLES = {
    "superuser": "admin",
    "operator": "olga",
    "auditor": "audrey",
    "team admin": "tara",
    "team member": "milo",
    "user": "una",
}
MAKE_ACCOUNTS = """
hashed = User.objects.get(username="admin").password
for name, group in {groups!r}.items():
    user = User.objects.update_or_create(username=name, defaults={{"password": hashed, "is_staff": bool(group)}})[0]
    user.groups.set(Group.objects.filter(name=group))
"""

expect.set_options(timeout=1000 * TIMEOUT)


def make_accounts(site, groups):
    """Gives each user the tests' password. One who has a group is made staff."""
    made = site.run("shell", "--verbosity=0", "-c", MAKE_ACCOUNTS.format(groups=groups))
    assert made.returncode == 0, made.stderr


def make_roles(site):
    make_accounts(site, {"olga": "Operators", "audrey": "Auditors", "tara": None, "milo": None, "una": None})
    team = {"name": TEAM, "admins": ["tara"], "members": ["milo"]}
    assert site.operator.post("/api/teams/", json=team).is_success


def write(field, text):
    """Replaces what a field holds, key by key. Playwright's `fill` would send no key events."""
    field.click()
    field.press("ControlOrMeta+a")
    field.press("Backspace")
    field.press_sequentially(text)
    expect(field).to_have_value(text)


def log_in(page, name, password=PASSWORD):
    """Fills in the login form that the page shows, and sends it."""
    write(page.get_by_label("Username"), name)
    page.keyboard.press("Tab")
    page.keyboard.type(password)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def go_back(page):
    """Presses Back. A page from the back-forward cache fires no `load`, which Playwright's `go_back` waits for."""
    left = page.url
    page.evaluate("history.back()")
    page.wait_for_function("left => location.href !== left && document.readyState === 'complete'", arg=left)


def new_tab(page, address):
    (tab := page.context.new_page()).goto(address)
    return tab


class Line:
    """The network between a browser and the site. A browser that uses `url` loses every connection at `cut`."""

    def __init__(self, site):
        self._target = site.operator.base_url.host, site.operator.base_url.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._ends, self._is_cut, self._lock = [], False, threading.Lock()
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        with self._lock:
            self._is_cut = True
            while self._ends:
                _hang_up(self._ends.pop())

    def mend(self):
        self._is_cut = False

    def close(self):
        self.cut()
        _hang_up(self._listener)

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                with self._lock:
                    if self._is_cut:
                        near.close()
                        continue
                    self._ends += near, (far := socket.create_connection(self._target))
                for pair in (near, far), (far, near):
                    threading.Thread(target=_carry, args=pair, daemon=True).start()


def _carry(source, sink):
    with suppress(OSError):
        while data := source.recv(2**16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def _hang_up(end):
    with suppress(OSError), end:
        end.shutdown(socket.SHUT_RDWR)
