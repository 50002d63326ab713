"""Texts coloured by attention, as a page with no script and nothing to fetch."""

import html
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jinja2
import torch
from torch import Tensor

Passage = tuple[str, Sequence[tuple[int, int]], Tensor]  # a text, its tokens' spans, and A [r, n]


class Entry(NamedTuple):
    label: str
    probability: float
    passages: Sequence[Passage]


def _pieces(passage: Passage) -> Iterator[tuple[str, float | None, list[int]]]:
    """The whole text in order: tokens with their weight and shades, and what lies between."""
    text, spans, attention = passage
    done = 0
    if spans:
        views = torch.cat([attention.mean(0, keepdim=True), attention]).nan_to_num()
        shades = (100 * views / views.amax(1, keepdim=True).clamp(min=1e-30)).round().int()
        for (start, end), weight, shade in zip(
            spans, views[0].tolist(), shades.t().tolist(), strict=True
        ):
            yield text[done:start], None, []
            yield text[start:end], weight, shade
            done = end
    yield text[done:], None, []


class Heatmap:
    def __init__(self, entries: Sequence[Entry], hops: int) -> None:
        pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
        template = pages.get_template("heatmap.html")
        self._page = template.render(entries=entries, views=range(hops + 1), pieces=_pieces)

    def __str__(self) -> str:
        return self._page

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and buttons apart from the notebook's.
        style = "width: 100%; height: 26em; border: 0; resize: vertical"
        return f'<iframe sandbox="" style="{style}" srcdoc="{html.escape(self._page)}"></iframe>'
