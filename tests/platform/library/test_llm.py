"""`from reins import LLM`, on the fake backend, beside a server that has the same model and data folder."""

import json
import os
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import psutil
import pytest
from tqdm import tqdm

from benchmarks import fake
from benchmarks.services import TIMEOUT, until
from reins import LLM, GenerationError, PromptError, SamplingParams
from tests.harness.site import FAKE_MODEL, HELLO, is_gone, unique

GREEDY = SamplingParams(temperature=0, max_tokens=8)
LONG = SamplingParams(max_tokens=4000, ignore_eos=True)


def texts(results):
    return [output.text for result in results for output in result.outputs]


def tokens(results):
    return [output.token_ids for result in results for output in result.outputs]


def live(server, **filters):
    return [row for status in ("queued", "running") for row in server.operator.rows(status=status, **filters)]


def until_generating(server, name, count=1):
    def have_output():
        rows = [row for row in server.operator.rows(session=name, status="running") if row["completion_tokens"]]
        return rows if len(rows) >= count else None

    return until(have_output)


def abort_soon(server, name, count=1):
    until_generating(server, name, count)
    return server.operator.abort(session=name)


def test_importing_the_library_imports_nothing_heavy():
    program = "import sys, reins; assert 'tqdm' not in sys.modules; from reins import LLM; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert {"django", "torch", "numpy", "pydantic", "transformers"}.isdisjoint(imported.split())


def test_results_are_the_servers_own_and_are_records(llm, server, tokenizer):
    [one, two] = llm.generate(["Once upon a time", "The sea"], GREEDY)
    [chat] = llm.chat(HELLO, GREEDY)

    body = {"temperature": 0, "max_tokens": 8}
    assert (
        two.outputs[0].text
        == server.operator.post("/v1/completions", json=body | {"prompt": "The sea"}).json()["choices"][0]["text"]
    )
    reply = server.operator.post("/v1/chat/completions", json=body | {"messages": HELLO}).json()
    assert chat.outputs[0].text == reply["choices"][0]["message"]["content"]
    assert (one.prompt, one.prompt_token_ids) == ("Once upon a time", tokenizer.encode("Once upon a time").ids)
    assert chat.prompt.endswith("Tell me about the sea.<|im_end|>\n<|im_start|>assistant\n")
    [output] = one.outputs
    assert (output.index, output.finish_reason, output.stop_reason, output.logprobs) == (0, "length", None, None)
    assert tokenizer.decode(output.token_ids) == output.text and len(output.token_ids) == 8
    record = server.operator.record(one.request_id)
    assert (record["status"], record["transport"], record["label"]) == ("completed", "library", "0/2")
    assert (record["model"], record["completion_tokens"]) == (f"{FAKE_MODEL} (script 1)", 8)
    with server.admin() as console:
        assert "the Python library" in console.get(f"/admin/requests_app/request/{one.request_id}/change/").text


def test_prompts_and_parameters_come_in_any_of_vllms_forms(llm, tokenizer):
    ids = tokenizer.encode("The sea").ids
    expected = texts(llm.generate("The sea", GREEDY))
    for one in ids, np.array(ids), {"prompt": "The sea"}, {"prompt_token_ids": np.array(ids)}:
        assert texts(llm.generate(one, GREEDY)) == expected
    for two in ("The sea", ids), np.array([ids, ids]), [np.array(ids), list(np.array(ids))], iter(["The sea"] * 2):
        assert texts(llm.generate(two, GREEDY, priority=[-5, 3])) == expected * 2
    assert llm.generate([]) == llm.chat([]) == []

    results = llm.chat([HELLO, tuple(HELLO)], [SamplingParams(n=3, max_tokens=np.int64(2)), SamplingParams()])
    assert [[len(output.token_ids) for output in result.outputs] for result in results] == [[2, 2, 2], [16]]
    assert [output.index for output in results[0].outputs] == [0, 1, 2]
    assert len(llm.chat(HELLO)[0].outputs[0].token_ids) == 16
    with pytest.raises(ValueError, match="has 2 items, and there are 1 prompts"):
        llm.generate("The sea", [GREEDY, GREEDY])
    with pytest.raises(TypeError, match="must be a SamplingParams"):
        llm.generate("The sea", {"max_tokens": 3})


def test_an_output_says_what_stopped_it(llm, tokenizer):
    [[ids]] = [tokens(llm.generate("The sea", GREEDY))]
    word = tokenizer.decode([ids[4]])
    stops = [{"stop": ["NEVER", word]}, {"stop_token_ids": [ids[4]]}, {}]
    results = llm.generate(["The sea"] * 3, [SamplingParams(temperature=0, max_tokens=None, **each) for each in stops])
    outputs = [result.outputs[0] for result in results]
    assert [(each.finish_reason, each.stop_reason) for each in outputs] == [("stop", x) for x in (word, ids[4], None)]
    assert outputs[0].text == tokenizer.decode(ids[:4])


def test_a_replys_thinking_and_tool_calls_stay_in_its_text(llm):
    reply = '<think>Hm.</think><tool_call>{"name": "weather", "arguments": {}}</tool_call>'
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
    [result] = llm.chat([{"role": "user", "content": fake.script(reply)}], SamplingParams(max_tokens=99), tools=tools)
    assert (result.outputs[0].text, result.outputs[0].finish_reason) == (reply, "stop")
    assert "weather" in result.prompt.replace(fake.script(reply), "")


def test_the_bar_counts_the_prompts(llm, capsys):
    llm.generate(["a", "b", "c"], GREEDY)
    shown = capsys.readouterr()
    assert "3/3" in shown.err and "tokens/s" in shown.err and not shown.out
    llm.generate("a", GREEDY, use_tqdm=partial(tqdm, desc="Mine"))
    assert "Mine: 100%" in capsys.readouterr().err
    llm.generate("a", GREEDY, use_tqdm=False)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("bad", "cause"),
    [("word " * 5000, "context"), ([10**6], "vocabulary"), ("", "empty"), (None, "not None"), (["a"], "a string or")],
    ids=["long", "unknown token", "empty", "None", "nested"],
)
def test_a_bad_prompt_names_its_index_and_nothing_runs(llm, server, bad, cause):
    with pytest.raises(PromptError, match=f"^Item 450: .*{cause}") as refused:
        llm.generate(["fine"] * 450 + [bad, "fine"], LONG, name=(name := unique()))
    assert refused.value.index == 450
    assert {row["status"] for row in server.operator.rows(session=name)} <= {"rejected"}
    assert len(llm.generate("fine", GREEDY, name=name)) == 1


def test_the_server_neither_offers_nor_needs_the_scripts_model(llm, server):
    assert [each["id"] for each in server.operator.get("/v1/models").json()["data"]] == [FAKE_MODEL]
    assert server.operator.post("/v1/completions", json={"prompt": "Hi"}).json()["model"] == FAKE_MODEL
    assert server.operator.post("/v1/completions", json={"prompt": "Hi", "model": llm.model}).status_code == 404
    [own] = (engine["id"] for engine in server.engines() if engine["model"] == FAKE_MODEL)
    server.operator.pause(engine=own)
    try:
        assert server.operator.get("/health").status_code == 503
        assert len(llm.generate("Hi", GREEDY)) == 1
    finally:
        server.operator.resume(engine=own)


def test_an_operator_can_pause_a_script_or_abort_it(llm, server, meanwhile):
    aborting = meanwhile(abort_soon, server, name := unique(), 2)
    with pytest.warns(RuntimeWarning, match="2 of 2 requests were aborted"):
        results = llm.generate(["a", "b"], LONG, name=name)
    aborting.result()
    for result in results:
        record, [output] = server.operator.record(result.request_id), result.outputs
        assert (output.finish_reason, len(output.token_ids)) == ("abort", record["completion_tokens"])

    server.operator.pause(user=record["user"])
    try:
        with pytest.raises(RuntimeError, match="paused this user's calls"):
            llm.generate("a")
    finally:
        server.operator.resume(user=record["user"])


def test_a_failure_is_raised_with_the_results_of_the_others(llm):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    impossible = SamplingParams(max_tokens=99, structured_outputs={"json": schema})
    with pytest.raises(GenerationError, match=r"1 of 2 requests failed. Item 1: ") as failed:
        llm.generate(["a", "b"], [GREEDY, impossible])
    assert [result.outputs[0].finish_reason for result in failed.value.results] == ["length", "error"]
    assert list(failed.value.errors) == [1]


def test_a_named_run_goes_on_from_its_tokens_as_often_as_it_is_stopped(llm, server, meanwhile):
    prompts, name = ["short", "long", "several"], unique()
    lengths = [{"max_tokens": 1}, {"max_tokens": 400, "stop": "NEVER"}, {"max_tokens": 400, "n": 2}]
    params = [SamplingParams(ignore_eos=True, **each) for each in lengths]
    partials = []
    for _ in range(2):
        aborting = meanwhile(abort_soon, server, name, 2)
        with pytest.warns(RuntimeWarning, match="2 of 3"):
            partials.append(llm.generate(prompts, params, name=name))
        aborting.result()
    results = llm.generate(prompts, params, name=name)

    assert results[0].request_id == partials[0][0].request_id
    for first, second, whole in list(zip(*map(tokens, [*partials, results]), strict=True))[1:]:
        assert 0 < len(first) < len(second) < len(whole) == 400
        assert first == whole[: len(first)] and second == whole[: len(second)]
    # The seed that the first call drew has lasted, so the output is what one call would have made.
    select = "SELECT params FROM requests_app_body JOIN requests_app_request ON id = request_id WHERE public_id = '{}'"
    params[1] = params[1].clone()
    params[1].seed = json.loads(server.query(select.format(partials[0][1].request_id))[0][0])["seed"]
    assert texts(llm.generate("long", params[1])) == texts(results[1:2])
    rows = server.operator.rows(session=name)
    assert (len(rows), sum(row["completion_tokens"] for row in rows)) == (7, 1 + 3 * 400)

    params[1].seed = None
    assert llm.generate(prompts, params, name=name) == results
    assert len(server.operator.rows(session=name)) == 7

    erased = server.operator.post("/api/erase/", json={"req_ids": [partials[0][1].request_id]})
    assert erased.status_code == 200, erased.text
    assert server.operator.record(results[1].request_id)["blanked_at"]
    again = llm.generate(prompts, params, name=name)
    assert again[1].request_id != results[1].request_id and again[2] == results[2]


def test_a_name_cannot_be_used_for_other_inputs_or_twice_at_once(llm, server, meanwhile):
    llm.generate(["a", "b"], GREEDY, name=(name := unique()))
    for prompts, params, difference in [
        (["a", "c"], GREEDY, "another `prompt` in item 1"),
        (["a", "b"], SamplingParams(temperature=0, max_tokens=9), "another `max_tokens` in item 0"),
        (["a", "b", "c"], GREEDY, "a list of 2 prompts, and this one has 3"),
    ]:
        with pytest.raises(ValueError, match=f"The name '{name}' has been used with {difference}"):
            llm.generate(prompts, params, name=name)
    assert len(server.operator.rows(session=name)) == 2

    first = meanwhile(llm.generate, "a", LONG, name=(name := unique()))
    until_generating(server, name)
    with pytest.raises(ValueError, match="is going on in another call"):
        llm.generate("a", LONG, name=name)
    with pytest.warns(RuntimeWarning):
        server.operator.abort(session=name)
        first.result(TIMEOUT)


def test_ctrl_c_returns_once_the_list_is_aborted_and_the_next_call_works(llm, server, meanwhile):
    name = unique()
    meanwhile(lambda: until_generating(server, name) and os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a"] * 20, LONG, name=name)
    rows = server.operator.rows(session=name)
    assert [(row["status"], row["abort_reason"]) for row in rows] == [("aborted", "disconnect")] * 20
    assert len(llm.generate("a", GREEDY)) == 1


def test_a_killed_engine_is_a_pause(llm, server, meanwhile):
    params = SamplingParams(max_tokens=300, ignore_eos=True, seed=1)
    call = meanwhile(llm.generate, "a", params, name=(name := unique()))
    [row] = until_generating(server, name)
    [(pid,)] = server.query(
        f"SELECT pid FROM requests_app_process WHERE kind = 'engine' AND model = '{llm.model}' AND stopped_at IS NULL"
    )
    os.kill(pid, signal.SIGKILL)
    assert texts(call.result(TIMEOUT)) == texts(llm.generate("a", params))
    assert server.operator.record(row["id"])["attempts"] == 2


def test_a_killed_script_leaves_nothing_and_another_finishes_its_run(llm, server, start_script):
    """The script has no guard on `__main__`, a Django project of its own, and a fork that outlives it."""
    params = SamplingParams(max_tokens=400, ignore_eos=True, seed=1)
    script = start_script(
        f"""
        import os, time
        import django
        from django.conf import settings
        from reins import LLM, SamplingParams

        settings.configure(INSTALLED_APPS=["django.contrib.contenttypes"])
        django.setup()
        os.environ.update(DJANGO_SETTINGS_MODULE="shop.settings", DATABASE_URL="mysql://shop")
        llm = LLM({FAKE_MODEL!r}, settings={{"DATABASE_URL": {server.environment.get("DATABASE_URL", "")!r}}})
        if not (fork := os.fork()):
            time.sleep(600)
        print(fork, llm.model, flush=True)
        llm.generate(["a", "b"], {params!r}, name="killed")
        """
    )
    fork, model = script.stdout.readline().strip().split(" ", 1)
    try:
        assert model == f"{FAKE_MODEL} (script 2)"
        until_generating(server, "killed", 2)
        processes = [each for each in psutil.Process(script.pid).children(recursive=True) if each.pid != int(fork)]
        script.kill()
        until(lambda: all(map(is_gone, processes)))
    finally:
        os.kill(int(fork), signal.SIGKILL)
    assert len(processes) >= 3
    assert [row["status"] for row in server.operator.rows(session="killed")] == ["aborted"] * 2

    results = llm.generate(["a", "b"], params, name="killed")
    assert all(server.operator.record(each.request_id)["completion_tokens"] < 400 for each in results)
    assert texts(results) == texts(llm.generate(["a", "b"], params))


def test_a_bad_flag_is_an_error_that_names_it(server):
    with pytest.raises(ValueError, match=r"there is no key 'max_model_length'. Did you mean 'max_model_len'"):
        LLM(FAKE_MODEL, settings=server.environment, max_model_length=5)


@pytest.mark.slow
def test_a_model_that_cannot_load_is_an_error_and_leaves_no_process(server):
    before = psutil.Process().children(recursive=True)
    with pytest.raises(RuntimeError, match="Cannot load /no/such/model"):
        LLM("/no/such/model", settings=server.environment)
    assert set(psutil.Process().children(recursive=True)) <= set(before)


@pytest.mark.slow
def test_a_list_may_be_longer_than_a_call_and_than_the_queue(server, tokenizer):
    limits = {"REINS_MAX_PROMPTS": 100, "REINS_MAX_QUEUED": 150}
    prompts = [f"Number {number}" for number in range(1000)]
    with LLM(FAKE_MODEL, settings=server.environment | limits) as llm:
        results = llm.generate(prompts, SamplingParams(max_tokens=2))
    assert [tokenizer.decode(result.prompt_token_ids) for result in results] == prompts
    assert not live(server)
    with pytest.raises(RuntimeError, match="has been closed"):
        llm.generate("a")


@pytest.mark.slow
def test_a_run_goes_on_after_all_of_its_processes_were_killed_and_only_with_its_weights(server, start_script):
    params = SamplingParams(max_tokens=400, ignore_eos=True, seed=1)
    program = f"from reins import *; LLM({FAKE_MODEL!r}).generate('a', {params!r}, name='power cut')"
    script = start_script(program)
    until_generating(server, "power cut")
    processes = [psutil.Process(script.pid), *psutil.Process(script.pid).children(recursive=True)]
    for number in signal.SIGSTOP, signal.SIGKILL:
        for process in reversed(processes):
            process.send_signal(number)
    with LLM("another model", settings=server.environment) as other, pytest.raises(ValueError, match="other weights"):
        other.generate("a", params, name="power cut")
    with LLM(FAKE_MODEL, settings=server.environment) as llm:
        [result] = llm.generate("a", params, name="power cut")
        assert server.operator.record(result.request_id)["completion_tokens"] < 400
        assert texts([result]) == texts(llm.generate("a", params))


@pytest.mark.slow
def test_a_notebook_can_be_interrupted_and_restarted(server):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(env=server.environment)
    try:
        run = partial(client.execute_interactive, timeout=TIMEOUT)
        start = f"import asyncio; asyncio.get_running_loop(); from reins import *; llm = LLM({FAKE_MODEL!r})"
        assert run(start)["content"]["status"] == "ok"
        client.execute(f"llm.generate(['a'] * 3, {LONG!r}, name='notebook')")
        until_generating(server, "notebook", 3)
        manager.interrupt_kernel()
        assert client.get_shell_msg(timeout=TIMEOUT)["content"]["ename"] == "KeyboardInterrupt"
        assert not live(server, session="notebook")

        shown = []
        reply = run("await asyncio.sleep(0); assert llm.generate('a')[0].outputs[0].text", output_hook=shown.append)
        assert reply["content"]["status"] == "ok" and "1/1" in str(shown)
        client.execute(f"llm.generate('a', {LONG!r}, name='restarted')")
        until_generating(server, "restarted")
        processes = psutil.Process(manager.provisioner.pid).children(recursive=True)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    until(lambda: all(map(is_gone, processes)))
    assert [row["status"] for row in server.operator.rows(session="restarted")] == ["aborted"]
