"""`reins createkey`, `quota`, `team` and `price`, as a provisioning script runs them."""

import io
import shlex

import pytest
from django.core.management import CommandError, call_command

from requests_app.models import ApiKey, AuditEntry, Price, Team
from tests.harness import tables
from tests.harness.site import FAKE_MODEL, Client, unique

SCRIPT = [
    "price m --input 0.15 --output 0.60",
    "team red --create --admin fay --member gus hal --budget-per-month 50 --models m --note 'new team'",
    "createkey gus --team red --key-name ci --if-missing --tokens-per-day 1000 --expires-at 2999-01-01",
    "quota --user gus --requests-per-minute 60",
    "team red --remove hal",
    "team blue --delete",
]


def reins(line):
    output = io.StringIO()
    call_command(*shlex.split(line), stdout=output, stderr=io.StringIO())
    return output.getvalue().strip()


@pytest.fixture
def provisioned(world):
    return [reins(line) for line in SCRIPT]


def test_a_script_sets_everything_with_an_audit_entry_for_each_change(provisioned):
    key = ApiKey.objects.get()
    assert provisioned[2].startswith("reins_")
    assert [reins(line) for line in ("price", "team", "quota")] == [
        "m input=0.15 output=0.6 cached_input=0.15",
        "red members=fay,gus admins=fay models=m budget_per_month=50 spent_this_month=0",
        f"{key.public_id} user=gus name=ci team=red expires_at=2999-01-01T00:00:00Z requests_per_minute=60 "
        "tokens_per_day=1000 min_priority=0",
    ]
    entries = AuditEntry.objects.order_by("pk")
    assert [each.action for each in entries] == [
        *("price_change", "team_create", "key_create", "key_change", "team_change")
    ]
    assert ({each.via for each in entries}, entries[1].note) == ({"cli"}, "new team")


def test_each_line_run_twice_changes_nothing_the_second_time(world):
    for line in [*SCRIPT, "price m --remove", "team blue --create", "team blue --delete"]:
        first, before = reins(line), tables.dump()
        second = reins(line)
        assert tables.dump() == before, line
        assert second == ("" if line.startswith("createkey") else first) or "--delete" in line
    assert (Price.objects.count(), Team.objects.get().name) == (0, "red")


def test_what_is_not_given_stays_and_clearing_gives_no_right_to_jump_the_queue(provisioned):
    key = ApiKey.objects.get().public_id
    assert reins(f"quota {key} --tokens-per-day none").endswith("Z requests_per_minute=60 min_priority=0")
    assert reins(f"quota {key} --clear --max-live-requests 2").endswith("Z max_live_requests=2 min_priority=0")
    assert reins("team red --clear --admin gus --member fay") == "red members=fay,gus admins=gus spent_this_month=0"
    assert reins("price m --cached-input 0.01") == "m input=0.15 output=0.6 cached_input=0.01"
    assert reins("price m --input 0.2 --cached-input none") == "m input=0.2 output=0.6 cached_input=0.2"


def test_a_member_who_is_removed_loses_the_teams_key_and_a_script_then_makes_another(provisioned):
    reins("team red --remove gus")
    assert (reins("quota"), "revoked_at=" in reins(f"quota {ApiKey.objects.get().public_id}")) == ("", True)
    assert reins(SCRIPT[2]).startswith("reins_")


REFUSALS = {
    "createkey ben --tokens-per-day 1e6": "--tokens-per-day must be a valid integer, not '1e6'",
    "createkey ben --max-live-requests -1": "--max-live-requests must be from 0 to",
    "createkey ben --expires-at 2001-01-01": "--expires-at must be in the future",
    "createkey ben --team rde": "There is no team 'rde'",
    "createkey ben --team red --budget-per-month 51": "more than the team red has",
    "createkey ben --team red --operator": "not allowed with",
    "createkey ben --if-missing": "needs --key-name",
    "createkey ben --models m,other": "--models has 'other', which is no model",
    "quota --tokens-per-day 5": "Give a key's id, or --user",
    "quota key-0 --clear": "There is no key with the id 'key-0'",
    "quota '' --clear": "There is no key with the id ''",
    "quota --user ben --clear": "No user called 'ben' has a working key",
    "quota --user gus --tokens-per-day ''": "must be a name",
    "quota --user gus --budget-per-month 0.0000001": "up to 6 decimal places",
    "team rde --budget-per-month 5": "There is no team 'rde'",
    "team 'a b' --create": "may have 1 to 64 letters",
    "team blue --create --member ben 'no spaces'": "cannot be a user's name",
    "team red --member gus --remove gus": "both added and removed",
    "team red --remove gus guss": "There is no user 'guss' to remove",
    "team --member gus red": "Give the team's name",
    "team red --delete": "has keys or records",
    "team red --delete --clear": "--delete cannot be used with",
    "price other --input 1 --output 1": "no model that has been served",
    "price other --remove": "no model that has been served",
    "price m --input 1,5": "--input must be a decimal string",
    "price m --output none": "--output is required",
    "price m --cached-input 9": "--cached-input cannot be more than --input",
    "price m --remove --input 1": "--remove cannot be used with",
}


def test_bad_input_names_its_cause_and_changes_nothing(provisioned):
    before = tables.dump()
    for line, cause in REFUSALS.items():
        with pytest.raises(CommandError) as refusal:
            reins(line)
        assert (cause in str(refusal.value), tables.dump() == before) == (True, True), (line, refusal.value)


def test_a_change_to_a_users_keys_is_made_to_all_or_to_none(provisioned):
    for line in "createkey ida", "createkey ida --team red":
        reins(line)
    with pytest.raises(CommandError, match="more than the team red has"):
        reins("quota --user ida --budget-per-month 60")
    assert "budget" not in reins("quota --user ida")


def test_a_running_server_obeys_the_shell_at_once(site):
    name, body = unique(), {"prompt": "Hi", "max_tokens": 1}
    assert site.run("team", name, "--create", "--models", FAKE_MODEL.split("/")[1]).returncode == 0
    client = Client(site, site.new_key(name, "--team", name, "--requests-per-minute=1"))
    assert [client.post("/v1/completions", json=body).status_code for _ in range(2)] == [200, 429]
    assert site.run("quota", "--user", name, "--clear").returncode == 0
    assert client.post("/v1/completions", json=body).status_code == 200
    assert {row["team"] for row in client.rows()} == {name}
