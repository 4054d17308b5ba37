"""What the Helm chart repeats from Reins. .ci/check_chart runs the chart itself."""

import json
import re
from importlib.metadata import version
from pathlib import Path

from requests_app.management.engine_flags import FLAGS

CHART = Path(__file__).parents[1] / "charts/reins"
WITH_OWN_KEYS = {"model", "device", "lora", "upstream_key_env"}


def test_the_schema_has_every_engine_flag_with_its_choices():
    listed = json.loads((CHART / "values.schema.json").read_text())["definitions"]["flags"]["properties"]
    assert {name: set(flag.get("enum", ())) for name, flag in listed.items()} == {
        name: set(flag.get("choices", ())) for name, flag in FLAGS.items() if name not in WITH_OWN_KEYS
    }


def test_the_default_image_is_this_release():
    assert re.search('appVersion: "(.+)"', (CHART / "Chart.yaml").read_text())[1] == version("django-reins")
