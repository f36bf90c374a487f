import time


def eventually(condition, seconds=60):
    """Wait for what another thread or process will bring about, and give it."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return value
