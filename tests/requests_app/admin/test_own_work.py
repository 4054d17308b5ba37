"""Every user manages their own batches, files, webhooks, conversations and responses, and sees nobody else's."""

import re

import pytest
from django.contrib.auth.models import User
from playwright.sync_api import expect

from benchmarks.receiver import Receiver
from benchmarks.services import until
from requests_app.auth.callers import Caller
from requests_app.models import Conversation
from requests_app.operations import conversations
from tests.harness import batches, people
from tests.harness.forms import send, words

PAGES = "/admin/requests_app"


def press(page, name, role="link"):
    with page.expect_navigation():
        page.get_by_role(role, name=name, exact=True).last.click()


@pytest.mark.slow
@pytest.mark.needs("chromium")
def test_an_ordinary_user_runs_a_batch_hears_of_it_and_downloads_only_their_own_results(site, ana, open_page):
    others = batches.start(ana, [{"prompt": "Hi", "max_tokens": 1}])
    page = open_page(None)
    site.operator.new_key("una")
    page.goto(f"{PAGES}/webhook/add/")
    people.log_in(page, "una")
    with Receiver() as receiver:
        people.write(page.get_by_label("URL"), receiver.url)
        page.get_by_label("batch.completed").check()
        press(page, "Create", "button")
        hook = re.search(r"wh_\w+", page.inner_text("body"))[0]
        press(page, "Batches")
        press(page, "Add batch")
        data = batches.jsonl([{"prompt": "Hi", "max_tokens": 1}])
        page.locator("[type=file]").set_input_files({"name": "a.jsonl", "mimeType": "text/plain", "buffer": data})
        press(page, "Start", "button")
        with page.expect_download() as download:
            page.locator("tbody tr").first.get_by_role("link", name="Results").click()
        until(receiver.heard)
    site.operator.delete(f"/api/webhooks/{hook}/")
    assert '"status_code":200' in download.value.path().read_text()
    expect(page.locator("#results")).not_to_contain_text(others)
    file = ana.get(f"/v1/batches/{others}").json()["input_file_id"]
    refused = [page.request.get(path).status for path in (f"/v1/files/{file}/content", "/v1/files", "/api/requests/")]
    assert refused == [404, 401, 401]
    press(page, "Log out", "button")
    assert "/login/" in page.request.get(f"{PAGES}/batch/").url


@pytest.mark.parametrize("page", ["", "requests_app/request/", "requests_app/apikey/", "requests_app/apikey/token/"])
def test_the_operators_pages_stay_closed_to_an_ordinary_user(db, client, page):
    client.force_login(User.objects.create(username="una", is_superuser=True))
    assert client.get(f"/admin/{page}")["Location"].startswith("/admin/login/")


@pytest.fixture
def una(world, client):
    client.force_login(user := User.objects.create(username="una"))
    return user


def test_a_conversation_is_made_added_to_trimmed_and_deleted(una, client):
    own = send(client, client.get(f"{PAGES}/conversation/add/"), metadata='{"topic": "<b>sea</b>"}')
    assert "topic: &lt;b&gt;sea" in own.text
    address = f"{PAGES}/conversation/{Conversation.objects.get().pk}"
    for number in range(21):
        form = client.get(f"{address}/append/")
        page = send(client, form, role="user", content=f"Message {number}.")
    assert words(send(client, form, role="user", content="Message 20.")).count("Message 20.") == 1
    earlier = client.get(f"{address}/change/" + re.search(r'href="(\?after=[^"]+)', page.text)[1])
    assert ("Message 0." in page.text, "Message 1." in page.text, "Message 0." in earlier.text) == (False, True, True)
    question = client.get(re.search(r'href="([^"]+\?item=[^"]+)', page.text)[1])
    assert "user: Message 1." in question.text
    assert re.findall(r"Message ([012])\.", send(client, question).text) == ["0", "2"]
    client.post(f"{address}/delete/", {"confirmed": "yes"})
    assert Conversation.objects.exists()
    send(client, client.get(f"{address}/delete/"))
    assert not Conversation.objects.exists()


def test_an_edit_of_metadata_keeps_what_was_set_meanwhile(una, client):
    conversation = conversations.create(Caller(una), {"a": "1", "b": "2"}, {})
    form = client.get(f"{PAGES}/conversation/{conversation.pk}/describe/")
    conversations.set_metadata(conversation, {"a": "1", "b": "2", "c": "3"})
    refused = send(client, form, metadata='{"a": 9}')
    assert "must have strings" in refused.text
    send(client, refused, metadata='{"a": "9"}')
    assert Conversation.objects.get().metadata == {"a": "9", "c": "3"}


def test_not_even_a_superuser_opens_another_users_conversation(una, admin_client):
    conversation = conversations.create(Caller(una), {}, {})
    assert conversation.public_id not in admin_client.get(f"{PAGES}/conversation/").text
    pages = ("change", "append", "describe", "remove", "delete")
    assert {admin_client.get(f"{PAGES}/conversation/{conversation.pk}/{each}/").status_code for each in pages} == {404}


def test_a_responses_owner_deletes_its_texts_from_its_page_and_an_operator_erases_anyones(site, ana):
    body = {"input": "A secret", "max_output_tokens": 16}
    own, others = (each.post("/v1/responses", json=body).json()["id"] for each in (site.operator, ana))
    with site.admin() as browser:
        page = browser.get(f"{PAGES}/request/{others}/change/")
        assert "Delete this response" not in page.text
        assert browser.get(f"{PAGES}/request/{others}/delete-texts/").status_code == 403
        link = re.search('href="([^"]+)">Delete this response', browser.get(f"{PAGES}/request/{own}/change/").text)[1]
        assert own in (question := browser.get(link)).text
        assert "The texts were blanked" in send(browser, question).text
        assert (site.operator.record(own)["input"], ana.record(others)["input"]["input"]) == (None, "A secret")
        form = re.search(r'<form[^>]* action="([^"]+)">(?:(?!</form>).)*Erase its texts', page.text, re.DOTALL)
        fields = dict(re.findall(r'name="(\w+)" value="([^"]*)"', form[0]))
        erased = send(browser, browser.post(form[1], data=fields | {"next": page.url.path}))
    assert (erased.url, "A secret" in erased.text, ana.record(others)["input"]) == (page.url, False, None)
