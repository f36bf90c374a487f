"""New files that appear together or not at all, and never in place of another."""

import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from logit_loom.core import InvalidInput


@contextmanager
def new_files(*targets: Path) -> Iterator[list[Path]]:
    """Give a temporary path beside each target, which takes its name if the block succeeds."""
    temporaries = [target.parent / f".{secrets.token_hex(8)}.tmp" for target in targets]
    pairs = list(zip(temporaries, targets, strict=True))
    with ExitStack() as cleanup, ExitStack() as undo:
        for temporary, target in pairs:
            with writing(target):
                try:
                    target.lstat()
                except FileNotFoundError:
                    temporary.touch(exist_ok=False)
                    cleanup.callback(temporary.unlink, missing_ok=True)
                else:
                    raise FileExistsError
        yield temporaries
        for temporary, target in pairs:
            with writing(target), temporary.open("r+b") as file:
                os.fsync(file.fileno())
        for temporary, target in pairs:
            with writing(target):
                # A rename replaces what it finds, so claim the name first. A hard link would do
                # both at once, but exFAT and many network drives have none.
                target.touch(exist_ok=False)
                undo.callback(target.unlink, missing_ok=True)
                temporary.replace(target)
        undo.pop_all()


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Report any OSError in the block as a failure to write ``target``."""
    try:
        yield
    except FileExistsError:
        raise InvalidInput(
            f"{target} exists, and is never replaced; remove it or choose another name"
        ) from None
    except OSError as error:
        raise InvalidInput(f"cannot write {target}: {error.strerror or error}") from error
