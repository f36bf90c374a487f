"""Results, and how they look. A terminal and a notebook draw the same figures."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

from logit_loom.core.documents import Document


class Cell(NamedTuple):
    text: str
    heat: float = 0.0
    """From -1, a full blue, to 1, a full orange."""

    @property
    def colour(self) -> tuple[int, int, int]:
        """A background on which black text can be read."""
        share = min(abs(self.heat), 1.0)
        full = (245, 140, 50) if self.heat > 0 else (90, 160, 240)
        red, green, blue = (round(255 + (part - 255) * share) for part in full)
        return red, green, blue


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell | str]]


class Passage(NamedTuple):
    """Running text, in coloured pieces."""

    title: str
    cells: Sequence[Cell]


Figure = Table | Passage


class Result(Document, frozen=True):
    """What the lens found: a versioned JSON document that can also draw itself."""

    def figures(self) -> Iterable[Figure]:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return "".join(map(_html, self.figures()))


def as_cell(cell: Cell | str) -> Cell:
    return Cell(cell) if isinstance(cell, str) else cell


def shown(piece: str) -> str:
    """A token's text with its white space made visible."""
    return piece.translate({32: "·", 10: "↵", 9: "→", 13: "\\r"})


def signed(value: float, largest: float) -> Cell:
    return Cell(f"{value:+.2f}", value / largest if largest else 0.0)


def _html(figure: Figure) -> str:
    def tag(name: str, given: Cell | str) -> str:
        cell = as_cell(given)
        style = f' style="background:rgb{cell.colour};color:#000"' if cell.heat else ""
        return f"<{name}{style}>{escape(cell.text)}</{name}>"

    if isinstance(figure, Passage):
        spans = "".join(tag("span", cell) for cell in figure.cells)
        body = f'<pre style="white-space:pre-wrap">{spans}</pre>'
    else:
        lines = [[tag("th", name) for name in figure.columns]]
        lines += [[tag("td", cell) for cell in row] for row in figure.rows]
        body = "<table>" + "".join(f"<tr>{''.join(line)}</tr>" for line in lines) + "</table>"
    # The classes keep a notebook from reading dollar signs in a model's text as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{tag("h4", figure.title)}{body}</div>'
