"""What a reload makes of a changed file."""

from types import SimpleNamespace

import pytest

from reins.supervisor import config
from reins.supervisor.children import AssignedEngine, WarmParent
from reins.supervisor.reload_plan import ReloadPlan


@pytest.fixture
def read(tmp_path):
    def read(*entries):
        (path := tmp_path / "models.toml").write_text("".join(f"[[models]]\n{each}\n" for each in entries))
        return config.read(path)

    return read


def running(configs):
    engines = [AssignedEngine(each, WarmParent()) for each in configs]
    for engine in engines:
        engine.is_ready = True
    return engines


def test_the_order_of_the_file_and_a_default_that_is_spelled_out_are_no_change(read):
    before = running(read('model = "a"\nloras = {x = "/x", y = "/y"}', 'model = "b"'))
    plan = ReloadPlan(before, read('model = "b"\ndtype = "auto"', 'model = "a"\nloras = {y = "/y", x = "/x"}'))
    assert (plan.changes, plan.left_alone) == ({}, ["b", "a"])


def test_a_model_whose_folder_has_been_deleted_is_left_alone(read, tmp_path):
    (folder := tmp_path / "mine").mkdir()
    before = running(read(entry := f'model = "{folder}"'))
    folder.rmdir()
    assert ReloadPlan(before, read(entry)).left_alone == ["mine"]


def test_an_edited_chat_template_is_a_change(read, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("first")
    before = running(read(entry := 'model = "a"\nchat_template = "chat.jinja"'))
    template.write_text("second")
    assert ReloadPlan(before, read(entry)).restarted == ["a"]


@pytest.mark.parametrize(("device", "warnings"), [("cuda", 1), ("auto", 0)])
def test_a_smaller_share_of_a_gpu_restarts_nothing_and_holds_from_the_next_start(read, monkeypatch, device, warnings):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    [engine] = running(read(entry := f'model = "a"\ndevice = "{device}"'))
    plan = ReloadPlan([engine], read(entry, 'model = "b"'))
    assert (plan.changes, sum("falls from 1 to 0.5" in each for each in plan.warnings())) == (
        {"added": ["b"]},
        warnings,
    )
    engine.reassign(plan.kept[engine])
    assert "--gpu-memory-share=0.5" in engine._arguments


def test_a_file_that_grows_while_it_is_read_is_read_again(read, tmp_path, monkeypatch):
    entries = ['model = "a"', 'model = "b"', 'model = "c"']
    read(entries[0])
    stages = [entries[:2], entries]
    monkeypatch.setattr(config, "time", SimpleNamespace(sleep=lambda _: stages and read(*stages.pop(0))))
    assert [each.options.name for each in config.read_when_written(tmp_path / "models.toml")] == ["a", "b", "c"]
