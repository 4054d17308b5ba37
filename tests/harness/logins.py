"""Signed-in clients for any users, made without the half second that checking each password takes."""

import json

from django.conf import settings

from benchmarks.services import TIMEOUT
from tests.harness.site import Browser

CSRF = "c" * 32
SIGN_IN = """
import json
from django.test import Client
sessions = {{}}
for name, group in {groups!r}.items():
    user = User.objects.get_or_create(username=name)[0]
    if group is not None:
        user.is_staff = True
        user.save()
        user.groups.set(Group.objects.filter(name=group))
    (client := Client()).force_login(user)
    sessions[name] = client.session.session_key
print(json.dumps(sessions))
"""


def sessions(site, groups):
    """Returns a session's key for each user. One who has a group is made staff, and "" is staff in no group."""
    made = site.run("shell", "--verbosity=0", "-c", SIGN_IN.format(groups=groups))
    assert made.returncode == 0, made.stderr
    return json.loads(made.stdout)


def browser(site, session, **options):
    cookies = {settings.SESSION_COOKIE_NAME: session, settings.CSRF_COOKIE_NAME: CSRF}
    headers = {"X-CSRFToken": CSRF, "Cookie": "; ".join(f"{name}={value}" for name, value in cookies.items())}
    client = Browser(base_url=site.url, headers=headers, timeout=TIMEOUT, trust_env=False, **options)
    client.submit = lambda path, **form: client.post(path, data=form)
    return client
