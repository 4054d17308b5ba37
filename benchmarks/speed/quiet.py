import psutil


def wait_for_quiet() -> None:
    """Some servers keep a core busy for a while after their last call."""
    for _ in range(20):
        if psutil.cpu_percent(0.5) * (psutil.cpu_count() or 1) < 20:
            return
