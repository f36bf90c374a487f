"""The interactive prompt: the commands of ``loom lens`` on a model that stays open."""

import inspect
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from inspect import Parameter
from pathlib import Path
from typing import Any

import typer

from logit_loom.core import InvalidInput, LoomError

from .drawing import draw
from .lens_actions import ON_THE_FILE, UNDER_EDITS, Lens, Result
from .output import AsJson, note, progress

_JSON = Parameter("as_json", Parameter.KEYWORD_ONLY, default=False, annotation=AsJson)


def perform(action: Callable[..., Result], lens: Lens, as_json: bool, **given: Any) -> None:
    with progress() as update:
        result = action(lens.watched(update), **given)
    draw(result, as_json)


def with_parameters(
    command: Callable[..., None],
    action: Callable[..., object],
    before: Sequence[Parameter] = (),
    after: Sequence[Parameter] = (),
    draws: bool = True,
) -> Callable[..., None]:
    """Show typer a command as having an action's help, and its parameters after the lens."""
    _, *own = inspect.signature(action).parameters.values()
    parameters = [*before, *own, *[_JSON] * draws, *after]
    keywords = [it.replace(kind=Parameter.KEYWORD_ONLY) for it in parameters]

    def shown(**given: Any) -> None:
        command(**given)

    shown.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    shown.__annotations__ = {it.name: it.annotation for it in keywords}
    shown.__doc__ = action.__doc__
    return shown


def edits(lens: Lens) -> None:
    """List the edits."""


def undo(lens: Lens) -> None:
    """Take back the last change to the stack."""
    lens.edits.undo()


def redo(lens: Lens) -> None:
    """Make that change again."""
    lens.edits.redo()


def off(lens: Lens, index: int) -> None:
    """Switch an edit off."""
    lens.edits.switch(index, False)


def on(lens: Lens, index: int) -> None:
    """Switch an edit on."""
    lens.edits.switch(index, True)


def strength(lens: Lens, index: int, value: float) -> None:
    """Set the strength of a vector or a projection."""
    lens.edits.set_strength(index, value)


def remove(lens: Lens, index: int) -> None:
    """Take an edit off the stack."""
    lens.edits.remove(index)


def load(lens: Lens, file: Path) -> None:
    """Replace the stack with saved edits."""
    lens.edits.restore(file)


def _commands(lens: Lens, usage: Sequence[str]) -> typer.Typer:
    epilog = "\n\n".join(["An edit is a command too:", *usage, "quit, or Ctrl-D, leaves."])
    app = typer.Typer(add_completion=False, rich_markup_mode=None, epilog=epilog)

    def amend(change: Callable[..., None], as_json: bool, **given: Any) -> None:
        change(lens, **given)
        draw(lens.edits.snapshot(), as_json)

    for action in (*ON_THE_FILE, *UNDER_EDITS):
        app.command(action.__name__)(with_parameters(partial(perform, action, lens), action))
    for change in (edits, undo, redo, off, on, strength, remove, load):
        command = with_parameters(partial(amend, change), change)
        # So that a negative number is not taken for an option.
        app.command(change.__name__, context_settings={"ignore_unknown_options": True})(command)
    return app


def converse(lens: Lens) -> None:
    """A mistake costs only its line. From a pipe, the exit status says whether there was one."""
    from logit_loom.lens.spelling import USAGE

    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 - gives input() line editing and history
    app, failed = _commands(lens, [*USAGE.values()]), False
    note(f"{lens.model.name}, {lens.loom.info.topology.blocks} blocks; try help")
    while True:
        try:
            line = input("lens> " if interactive else "").removeprefix("\ufeff").strip()
            if line in ("quit", "exit"):
                break
            if line.partition(" ")[0] in USAGE:
                lens.edits.push(line)
                line = "edits"
            if line and not line.startswith("#"):
                app(_words(line), prog_name="")
        except SystemExit as end:  # How typer ends every command, after its own messages.
            failed |= bool(end.code)
        except (LoomError, UnicodeDecodeError) as error:
            note(f"error: {error}")
            failed = True
        except KeyboardInterrupt:
            note("")
        except EOFError:
            break
    if failed and not interactive:
        raise typer.Exit(2)


def _words(line: str) -> list[str]:
    try:
        words = shlex.split(line)
    except ValueError:
        raise InvalidInput("the line lacks a closing quote; put a text in double quotes") from None
    return [*words[1:], "--help"] if words[0] == "help" else words
