"""The alert rules and the Grafana dashboard in monitoring/."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.services import program
from tests.harness.site import until

FOLDER = Path(__file__).parents[1] / "monitoring"
RULES = (FOLDER / "alerts.yml").read_text()
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]


def promtool(*arguments):
    result = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.needs("promtool")
def test_the_rules_are_valid_and_fire_when_they_should():
    promtool("check", "rules", "--lint-fatal", FOLDER / "alerts.yml")
    promtool("test", "rules", FOLDER / "alerts_test.yml")


def test_every_alert_is_tested_both_ways_and_documented():
    alerts, tests = set(re.findall(r"- alert: (\w+)", RULES)), (FOLDER / "alerts_test.yml").read_text()
    assert alerts == set(re.findall(r"- alertname: (\w+)", tests))
    assert alerts == set(re.findall(r"alertname: (\w+),.*exp_alerts: \[\]", tests))
    assert alerts == set(re.findall(r"`(Reins[A-Z]\w+)`", (FOLDER.parent / "docs/operating/monitoring.md").read_text()))


@pytest.mark.needs("promtool")
def test_every_query_of_the_dashboard_parses(tmp_path):
    rules = [{"record": f"query{n}", "expr": re.sub(r"\$__\w+", "5m", query)} for n, query in enumerate(QUERIES)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"{len(QUERIES)} rules found" in promtool("check", "rules", tmp_path / "rules.yml")


def test_they_use_only_metrics_and_labels_that_are_served(site):
    def scrape():
        return list(text_string_to_metric_families(site.operator.get("/metrics").text))

    site.ana.post("/v1/completions", json={"prompt": "Hello", "max_tokens": 3, "ignore_eos": True})
    until(lambda: any(family.samples for family in scrape() if family.name == "reins_time_between_tokens_seconds"))
    # A gauge of teams has no sample until a team has a budget.
    labels = {family.name: set() for family in scrape() if family.type == "gauge"}
    labels |= {sample.name: set(sample.labels) for family in scrape() for sample in family.samples}
    variables = [variable["query"] for variable in DASHBOARD["templating"]["list"]]
    used = re.findall(r"\b(reins_\w+)(\{.*?\})?", "\n".join([RULES, *QUERIES, *variables]))
    assert len(used) > len(QUERIES)
    for name, selector in used:
        assert name in labels
        assert set(re.findall(r"(\w+)=", selector)) <= labels[name] | {"job"}, name
