import threading

from benchmarks.services import until
from requests_app.worker import cores
from requests_app.worker.cores import CoreLock


def test_busy_engines_take_turns_and_never_compute_together(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "SLICE_SECONDS", 0)
    monkeypatch.setattr(cores, "PATIENCE_SECONDS", 600)
    steps, stop = [], threading.Event()

    def run(name):
        lock = CoreLock(tmp_path)
        while not stop.is_set():
            lock.take()
            steps.append(name)
            stop.wait(0.001)
            steps.append(name)
        lock.release()

    threads = [threading.Thread(target=run, args=[name]) for name in "ab"]
    for thread in threads:
        thread.start()
    try:
        until(lambda: "".join(steps).count("ab") > 20)
    finally:
        stop.set()
    for thread in threads:
        thread.join()
    assert steps[::2] == steps[1::2]


def test_an_engine_that_hangs_in_its_turn_does_not_stop_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "PATIENCE_SECONDS", 0.05)
    hung = CoreLock(tmp_path)
    hung.take()
    (other := threading.Thread(target=CoreLock(tmp_path).take, daemon=True)).start()
    assert until(lambda: not other.is_alive())
