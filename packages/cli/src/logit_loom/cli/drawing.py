"""The lens's figures in a terminal."""

from typing import TYPE_CHECKING

from .output import _visible, write_json

if TYPE_CHECKING:
    from logit_loom.lens.figures import Cell, Result

_UNBOUNDED = 10_000


def draw(result: "Result", as_json: bool) -> None:
    if as_json:
        write_json(result.to_dict())
        return
    from rich import table
    from rich.console import Console
    from rich.text import Text

    from logit_loom.lens.figures import Passage, as_cell

    def text(given: "Cell | str") -> Text:
        """Never markup, and with no control sequence of the model's."""
        cell = as_cell(given)
        style = "black on rgb({},{},{})".format(*cell.colour) if abs(cell.heat) > 0.05 else ""
        return Text(_visible(cell.text).encode(errors="backslashreplace").decode(), style)

    console = Console()
    if not console.is_terminal:
        console.width = _UNBOUNDED
    for figure in result.figures():
        console.print(text(figure.title), style="bold")
        if isinstance(figure, Passage):
            console.print(Text().join(map(text, figure.cells)), end="\n\n")
            continue
        grid = table.Table(box=None, pad_edge=False, show_header=bool(figure.columns))
        for name in figure.columns or [""] * max(map(len, figure.rows), default=0):
            grid.add_column(text(name), overflow="fold")
        for row in figure.rows:
            grid.add_row(*map(text, row))
        console.print(grid, "")
