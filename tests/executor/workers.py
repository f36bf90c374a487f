"""A worker for the pools' tests. Other processes import it by name."""

import os
import signal
import sys
import threading
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

from logit_loom.core import InvalidInput, Poisoned


@contextmanager
def worker(folder):
    """A job is a verb and its argument. The folder has a file for each worker that is open."""
    name = uuid.uuid4().hex
    (mark := Path(folder, f"open-{name}")).write_text(str(os.getpid()))

    def work(job, cancel):
        verb, argument = job
        match verb:
            case "who":
                return name
            case "nap":
                time.sleep(argument)
            case "refuse":
                raise InvalidInput(argument)
            case "poison":
                raise Poisoned(argument)
            case "divide":
                return 1 / argument
            case "lock":
                return threading.Lock()
            case "exit":
                sys.exit(3)
            case "die" if argument is None or not Path(folder, argument).exists():
                Path(folder, argument or "always").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            case "wait":
                Path(folder, "waiting").touch()
                while not cancel.cancelled:
                    time.sleep(0.005)
                Path(folder, "told").touch()
        return argument

    try:
        yield work
    finally:
        mark.unlink()


def broken():
    raise InvalidInput("no such model")


def fatal():
    os.kill(os.getpid(), signal.SIGKILL)
