"""Codex and Claude Code, the real programs, set up as the manual says. They are installed from npm."""

import os
import re
import subprocess
from io import BytesIO
from pathlib import Path

import pytest
from PIL import Image

from benchmarks import fake
from benchmarks.services import until
from benchmarks.vision import as_file, picture
from tests.harness.fixtures import shared_site
from tests.harness.templates import path_of, qwen_call

pytestmark = [pytest.mark.slow, pytest.mark.needs("npm", "node")]

MODEL = "tests/fake-vision"
PACKAGES = ["@openai/codex@0.177.3", "@anthropic-ai/claude-code@2.1.358"]
MANUAL = Path(__file__).parents[3] / "docs/guides/tools.md"
CODEX_OFFLINE = """check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
features.apps = false
"""


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("npm")
    subprocess.run(["npm", "install", "--no-audit", "--prefix", folder, *PACKAGES], check=True, capture_output=True)
    return folder / "node_modules/.bin"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    flag = f"--chat-template={path_of('qwen3_6')}"
    with shared_site(tmp_path_factory.mktemp("agents"), MODEL, flag, **fake.variables()) as site:
        yield site


@pytest.fixture
def start(programs, site, tmp_path):
    """A function that starts an agent on a prompt, with a home folder of its own."""

    def example(language, word):
        [block] = (b for b in re.findall(rf"```{language}\n(.*?)```", MANUAL.read_text(), re.DOTALL) if word in b)
        block = block.replace("http://127.0.0.1:8000", site.url).replace("YOUR_MODEL", MODEL)
        return block.replace("YOUR_KEY", site.ana.key)

    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(CODEX_OFFLINE + example("toml", "wire_api"))
    (tmp_path / "work").mkdir()
    codex, claude = example("sh", "codex").strip(), example("sh", "ANTHROPIC_BASE_URL").strip()
    commands = {
        "codex": f'{codex} exec --skip-git-repo-check --sandbox danger-full-access "$0"',
        "claude": f'{claude} --allowedTools=Bash --permission-mode default -p "$0"',
    }
    variables = {"PATH": f"{programs}:{os.environ['PATH']}", "HOME": str(tmp_path), "DISABLE_AUTOUPDATER": "1"}
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    started = []

    def start(agent, prompt):
        if agent == "codex_websocket":
            with (tmp_path / ".codex/config.toml").open("a") as config:
                config.write(example("toml", "supports_websockets"))
            agent = "codex"
        command = re.sub(r"(?m)^((?:\w+=\S+ )*)(codex|claude)\b", r"\1exec \2", commands[agent])
        started.append(subprocess.Popen(["sh", "-c", command, prompt], env=variables, cwd=tmp_path / "work", **options))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.wait()


def call(agent, command):
    written = qwen_call("exec_command", cmd=command) if "codex" in agent else qwen_call("Bash", command=command)
    return f"I need the shell.\n</think>\n\n{written}"


@pytest.mark.parametrize("agent", ["codex", "claude"])
def test_an_agent_calls_a_tool_and_its_second_call_comes_from_the_cache(site, start, tmp_path, agent):
    process = start(agent, fake.script(call(agent, "touch made && expr 42 \\* 1000"), "Good.\n</think>\n\nAll done."))
    output, _ = process.communicate()
    assert (process.returncode, "All done." in output, (tmp_path / "work/made").exists()) == (0, True, True), output

    second, first = site.operator.rows(session=site.ana.rows()[0]["session"])
    assert (first["status"], second["status"]) == ("completed", "completed")
    assert second["cached_tokens"] >= 0.9 * first["prompt_tokens"] > 5000
    assert "42000" in str(site.ana.record(second["id"])["input"])


def test_claude_code_sends_a_screenshot(site, start, tmp_path):
    (shot := tmp_path / "work/shot.png").write_bytes(as_file(picture(0, 640, 400)))
    reading = f"I will look.\n</think>\n\n{qwen_call('Read', file_path=str(shot))}"
    process = start("claude", fake.script(reading, "Good.\n</think>\n\nAll done."))
    output, _ = process.communicate()
    assert (process.returncode, "All done." in output) == (0, True), output

    second, _ = site.operator.rows(session=site.ana.rows()[0]["session"])
    [address] = re.findall(r"/api/images/\w+", str(site.ana.record(second["id"])["input"]))
    assert Image.open(BytesIO(site.ana.get(address).content)).size == (640, 400)


def test_codex_warms_the_cache_and_sends_only_what_is_new_over_its_websocket(site, start, tmp_path):
    script = fake.script(call("codex", "touch made && expr 42 \\* 1000"), "Good.\n</think>\n\nAll done.")
    process = start("codex_websocket", script)
    output, _ = process.communicate()
    assert (process.returncode, "All done." in output, (tmp_path / "work/made").exists()) == (0, True, True), output

    second, first, warm_up = rows = site.operator.rows(session=site.ana.rows()[0]["session"])
    assert {(row["status"], row["transport"]) for row in rows} == {("completed", "websocket")}
    assert (warm_up["completion_tokens"], first["cached_tokens"] > 0.9 * warm_up["prompt_tokens"]) == (0, True)
    assert second["cached_tokens"] >= 0.9 * first["prompt_tokens"] > 5000
    sent = site.ana.record(second["id"])["input"]
    assert (sent["previous_response_id"], len(sent["input"]), "42000" in str(sent["input"])) == (first["id"], 1, True)


@pytest.mark.parametrize(
    ("agent", "message"),
    [("codex", "reason: abort"), ("codex_websocket", "reason: abort"), ("claude", "aborted by an operator")],
)
def test_an_operators_abort_of_its_session_stops_an_agent_with_a_message(site, start, agent, message):
    process = start(agent, fake.script(None))
    [row] = until(lambda: [row for row in site.operator.rows(status="running") if row["completion_tokens"]])
    [stopped] = site.operator.abort(session=row["session"])["aborted"]
    output, _ = process.communicate()
    assert (process.returncode != 0, message in output) == (True, True), output
    rows = [each for each in site.operator.rows(session=row["session"]) if not each["id"].startswith("resp_warm_")]
    assert [f"{each['id']}_0" for each in rows] == [stopped["request_id"]]
