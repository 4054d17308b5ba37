"""People use the console's forms: with real keys, in two tabs, with Back, and with mistakes on the way."""

import json

import pytest
from playwright.sync_api import expect

from benchmarks.receiver import Receiver
from benchmarks.services import until
from tests.harness import batches
from tests.harness.people import go_back, log_in, make_accounts, new_tab, write
from tests.harness.site import PASSWORD, unique

pytestmark = pytest.mark.needs("chromium")
PAGES = "/admin/requests_app"


def press(page, name):
    with page.expect_navigation():
        page.get_by_role("button", name=name, exact=True).click()


def test_an_ordinary_user_signs_in_and_changes_their_password(site, open_page):
    make_accounts(site, {(name := unique()): None})
    (page := open_page(None)).goto("/account/")
    log_in(page, name)
    page.get_by_role("link", name="Change password").click()
    for label, text in {
        "Old password": PASSWORD,
        "New password": "a new secret",
        "New password confirmation": "a new secret",
    }.items():
        write(page.get_by_label(label, exact=True), text)
    page.keyboard.press("Enter")
    expect(page.get_by_text("Your password was changed")).to_be_visible()
    press(page, "Log out")
    log_in(page, name, "a new secret")
    expect(page.get_by_role("heading", name="Your account")).to_be_visible()


@pytest.mark.slow
def test_groups_are_saved_through_a_validation_error_a_stale_tab_and_back(site, page):
    site.operator.new_key(name := unique())
    [(pk,)] = site.query(f"SELECT id FROM auth_user WHERE username = '{name}'")
    address, groups = f"/admin/auth/user/{pk}/change/", lambda: site.operator.audit()[0]["result"]["groups"]
    page.goto(address)
    page.get_by_label("Auditors").check()
    write(page.get_by_label("Username"), "not a name")
    press(page, "Save")
    write(page.get_by_label("Username"), name)
    press(page, "Save")
    assert groups() == ["Auditors"]
    expect(page.get_by_text("lacks “Staff status”")).to_be_visible()

    stale, left = new_tab(page, address), new_tab(page, address)
    left.get_by_role("link", name="Groups").click()
    left.wait_for_url("**/group/")
    page.goto(address)
    page.get_by_label("Auditors").uncheck()
    press(page, "Save")
    stale.get_by_label("Operators").check()
    press(stale, "Save")
    assert groups() == ["Operators"]
    go_back(left)
    write(left.get_by_label("First name"), "Ana")
    press(left, "Save")
    assert groups() == ["Operators"]


def test_a_preview_gives_way_when_its_boxes_change_and_aborts_only_what_it_lists(site, ana, open_page):
    wide, narrow = ana.start_endless(), ana.start_endless(user=(visitor := unique()))
    (page := open_page("operator")).get_by_role("link", name="Abort by selector").click()
    write(page.get_by_label("User", exact=True), "ana")
    page.keyboard.press("Enter")
    expect(page.get_by_text(wide)).to_be_visible()
    write(page.get_by_label("End user"), visitor)
    expect(page.get_by_role("button", name="Abort", exact=True)).to_be_hidden()
    page.keyboard.press("Enter")
    expect(page.get_by_text(f"1 request is live with user “ana” and end user “{visitor}”")).to_be_visible()
    late = ana.start_endless(user=visitor)
    press(page, "Abort")
    assert [ana.record(each)["status"] for each in (wide, narrow, late)] == ["running", "aborted", "running"]
    page.get_by_role("link", name="See and abort the rest").click()
    expect(page.get_by_role("dialog")).to_contain_text(late)
    press(page, "Abort")
    assert [row["id"] for row in ana.rows(status="running")] == [wide]


@pytest.mark.slow
def test_a_teams_admin_sees_a_typing_mistake_before_it_revokes_a_key(site, open_page):
    team, boss, member = (unique() for _ in range(3))
    site.operator.post("/api/teams/", json={"name": team, "admins": [boss], "members": [member]})
    key = site.operator.new_key(member, team=team)
    make_accounts(site, {boss: None})
    (page := open_page(boss)).get_by_role("link", name="Teams").click()
    page.get_by_role("link", name=team).click()
    write(page.get_by_label("Members"), f"{boss}\n{member[:-1]}")
    press(page, "Save")
    question = page.get_by_role("region", name="To confirm")
    expect(question).to_be_in_viewport()
    expect(question).to_contain_text(f"did you mean {member}?")
    expect(question).to_contain_text(key.id)
    write(page.get_by_label("Members"), boss)
    press(page, "Confirm and save")
    assert key.get("/v1/models").status_code == 200
    press(page, "Confirm and save")
    assert (key.get("/v1/models").status_code, site.operator.get(f"/api/teams/{team}/").json()["members"]) == (
        401,
        [boss],
    )


@pytest.mark.slow
def test_an_operator_makes_a_webhook_runs_a_batch_and_downloads_its_results(site, open_page):
    page = open_page("operator")
    with Receiver() as receiver:
        page.get_by_role("link", name="Webhooks").click()
        page.get_by_role("link", name="Add webhook").click()
        write(page.get_by_label("URL"), receiver.url)
        page.get_by_label("batch.completed").check()
        press(page, "Create")
        secret = page.locator(".secret").inner_text()
        page.reload()
        assert secret not in page.content()

        page.get_by_role("link", name="Batches").click()
        page.get_by_role("link", name="Add batch").click()
        lines = batches.jsonl([{"prompt": "Hi", "max_tokens": 2}] * 3)
        page.get_by_label("File", exact=True).set_input_files(
            {"name": "a.jsonl", "mimeType": "text/plain", "buffer": lines}
        )
        press(page, "Start")
        _, headers, body = until(lambda: receiver.calls)[0]
        batch = site.operator.openai().webhooks.unwrap(body, headers, secret=secret).data.id
        with page.expect_download() as download:
            page.get_by_role("row", name=batch).get_by_role("link", name="Results").click()
        assert [json.loads(line)["custom_id"] for line in download.value.path().read_text().splitlines()] == [
            f"line-{n}" for n in range(3)
        ]

        page.get_by_role("link", name="Webhooks").click()
        page.get_by_role("row", name="olga").first.get_by_role("link", name="Delete").click()
        press(page, "Delete this webhook")
    assert site.operator.audit()[0]["action"] == "webhook_delete"
