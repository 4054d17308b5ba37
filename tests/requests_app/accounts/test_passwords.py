"""The throttle on password sign-in."""

from datetime import timedelta

import pytest
from django.contrib.auth.models import Permission, User
from django.core.management import call_command
from django.db.models import F
from django.test import Client

from requests_app.accounts.passwords import client_address
from requests_app.auth import throttle
from requests_app.lifecycle import housekeeping
from requests_app.models import AuditEntry, SignInFailure
from tests.harness.site import Browser, unique

RIGHT = "the right password"


@pytest.fixture
def log_in(world, settings, monkeypatch):
    settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]  # The usual one is slow on purpose.
    for name, most in {"FOR_NAME_FROM_SOURCE": 2, "FOR_NAME": 4, "FROM_ADDRESS": 5}.items():
        monkeypatch.setattr(throttle, name, most)
    for name in ("root", "other"):
        User.objects.create_superuser(name, password=RIGHT)

    def log_in(password="wrong", name="root", address="192.0.2.1", browser=None):
        form = {"username": name, "password": password}
        return (browser or Client()).post("/admin/login/?next=/admin/", form, REMOTE_ADDR=address)

    return log_in


def test_after_too_many_failures_even_the_right_password_waits_and_is_told_how_long(log_in):
    assert [log_in(name=name).status_code for name in ("root", " ｒoot ")] == [200, 200]
    SignInFailure.objects.update(at=F("at") - timedelta(minutes=10))
    refused = log_in(RIGHT)
    assert (refused.status_code, "reins_session" in refused.cookies) == (429, False)
    assert 240 < int(refused["Retry-After"]) <= 300
    assert "Try again in 5 minutes" in refused.text
    assert SignInFailure.objects.count() == 2  # A refusal does not make the wait longer.
    SignInFailure.objects.update(at=F("at") - timedelta(minutes=5))
    housekeeping.forget_what_has_expired()
    assert not SignInFailure.objects.exists()
    assert log_in(RIGHT).status_code == 302


def test_one_address_cannot_lock_a_user_out_and_the_users_sign_in_gives_it_no_more_tries(log_in):
    assert [log_in().status_code for _ in range(6)] == [200] * 2 + [429] * 4
    assert log_in(RIGHT, address="192.0.2.2").status_code == 302
    assert log_in().status_code == 429


def test_many_addresses_lock_out_only_browsers_that_the_user_has_never_used(log_in):
    known, stranger = Client(), Client()
    log_in(RIGHT, browser=known)
    log_in(RIGHT, "other", browser=stranger)
    [theirs] = [cookie.value for name, cookie in stranger.cookies.items() if name.startswith("reins_browser")]
    stranger.cookies[next(name for name in known.cookies if name.startswith("reins_browser"))] = theirs
    assert [log_in(address=f"192.0.2.{n}").status_code for n in range(5)] == [200] * 4 + [429]
    assert log_in(RIGHT, address="192.0.2.9", browser=stranger).status_code == 429
    assert log_in(RIGHT, browser=known).status_code == 302
    assert [log_in(browser=known).status_code for _ in range(3)] == [200, 200, 429]
    call_command("unlock", "root", note="asked")
    assert log_in(RIGHT).status_code == 302
    assert AuditEntry.objects.get().result == {"unlocked": 6}


def test_one_address_cannot_try_many_names_unless_it_is_a_proxys(log_in):
    assert [log_in(name=f"n\0{n}").status_code for n in range(6)] == [200] * 5 + [429]
    assert [log_in(name=f"n{n}", address="127.0.0.1").status_code for n in range(6)] == [200] * 6


def test_neither_the_name_nor_the_address_is_stored(log_in):
    log_in(name="my password by mistake")
    [stored] = map(repr, SignInFailure.objects.values())
    assert "mistake" not in stored
    assert "192.0.2" not in stored


@pytest.mark.parametrize(
    ("proxies", "https", "peer", "forwarded", "address"),
    [
        ([], False, "192.0.2.1", "198.51.100.1", "192.0.2.1"),
        ([], True, "10.0.0.1", "198.51.100.1", None),
        (["10.0.0.0/8"], True, "10.0.0.1", "203.0.113.7, 198.51.100.1, 10.0.0.2", "198.51.100.1"),
        (["10.0.0.0/8"], True, "::ffff:10.0.0.1", "2001:db8::1:2", "2001:db8::/64"),
        (["10.0.0.0/8"], True, "192.0.2.1", "198.51.100.1", "192.0.2.1"),
        (["10.0.0.0/8"], True, "10.0.0.1", "", None),
    ],
)
def test_only_trusted_proxies_say_where_a_client_is(rf, settings, proxies, https, peer, forwarded, address):
    settings.REINS_TRUSTED_PROXIES, settings.REINS_HTTPS = proxies, https
    assert client_address(rf.get("/", REMOTE_ADDR=peer, HTTP_X_FORWARDED_FOR=forwarded)) == address


@pytest.mark.slow
def test_web_processes_share_one_count_even_for_attempts_at_one_moment(site, meanwhile):
    name, other = unique(), site.another_web()

    def guess(url):
        with Browser(base_url=url, trust_env=False, timeout=None) as browser:
            browser.get("/admin/login/")
            return browser.submit("/admin/login/", username=name, password="wrong").status_code

    guesses = [meanwhile(guess, url) for url in [site.url, other.base_url] * 8]
    assert sorted(each.result() for each in guesses) == [200] * 10 + [429] * 6
    other.process.terminate()


@pytest.mark.parametrize("wanted", ["/account/", "/admin/", "/admin/requests_app/request/"])
def test_an_ordinary_user_signs_in_to_their_own_page(log_in, client, wanted):
    User.objects.create_user("una", password=RIGHT)
    page = client.post(f"/admin/login/?next={wanted}", {"username": "una", "password": RIGHT}, follow=True)
    assert (page.redirect_chain, SignInFailure.objects.count()) == ([("/account/", 302)], 0)
    assert client.get("/", follow=True).redirect_chain[-1][0] == "/account/"


def test_permissions_without_the_staff_box_are_explained(log_in, client):
    client.force_login(user := User.objects.create_user("audrey"))
    assert "Staff status" not in client.get("/account/").text
    user.user_permissions.set(Permission.objects.filter(codename="view_request"))
    assert "Ask a superuser to tick “Staff status”" in client.get("/admin/", follow=True).text


def test_a_user_changes_their_password_which_is_audited_throttled_and_ends_other_sessions(log_in, client):
    def change(old):
        new = dict.fromkeys(["new_password1", "new_password2"], "a quite new one")
        return client.post("/account/password/", {"old_password": old} | new).status_code

    user, other = User.objects.create_user("una", password=RIGHT), Client()
    for browser in client, other:
        browser.force_login(user)
    assert [change("wrong"), change(RIGHT)] == [400, 302]
    assert [browser.get("/account/").status_code for browser in (client, other)] == [200, 302]
    assert (log_in("a quite new one", "una").status_code, AuditEntry.objects.get().actor) == (302, "una")
    assert [change("wrong") for _ in range(3)] == [400, 400, 429]
