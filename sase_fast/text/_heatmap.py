"""Texts coloured by attention, as a page with nothing to fetch."""

import base64
import hashlib
import html
import zlib
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import jinja2
import torch
from torch import Tensor

MAX_TEXTS, MAX_TOKENS = 20_000, 1_000_000  # on a page; a browser slows down beyond
SHADES = "abcdefghij"  # class names, palest first. No class is no colour.


class Passage(NamedTuple):
    markup: str  # the text, escaped, with each token in a <u> of its overall shade
    peak: float  # the largest overall weight
    table: str  # for heatmap.js, which has its layout


class Entry(NamedTuple):
    label: str
    probability: float
    passages: Sequence[Passage]


def require_fit(texts: int, tokens: int) -> None:
    for count, most, unit in ((texts, MAX_TEXTS, "texts"), (tokens, MAX_TOKENS, "tokens")):
        if count > most:
            raise ValueError(
                f"a heat map holds up to {most:,} {unit}, and this would have {count:,}; "
                "make several of fewer texts"
            )


def _scaled(weights: Tensor, top: int) -> Tensor:
    """Bytes, with each row's largest at `top`."""
    return (top * weights / weights.amax(-1, keepdim=True)).round().to(torch.uint8)


def passage(text: str, spans: Sequence[tuple[int, int]], attention: Tensor) -> Passage:
    """`attention` is A [r, n], for the n tokens at `spans`."""
    if not spans:
        return Passage(html.escape(text), 0.0, "")
    overall, done = attention.mean(0), 0
    parts: list[str] = []
    for (start, end), shade in zip(spans, _scaled(overall, len(SHADES)).tolist(), strict=True):
        tag = f"<u class={SHADES[shade - 1]}>" if shade else "<u>"
        parts += html.escape(text[done:start]), tag, html.escape(text[start:end]), "</u>"
        done = end
    table = torch.cat([_scaled(overall[None], 255), _scaled(attention, len(SHADES))])
    packed = base64.b64encode(zlib.compress(table.numpy().tobytes())).decode()
    return Passage("".join(parts) + html.escape(text[done:]), float(overall.max()), packed)


class Heatmap:
    def __init__(self, entries: Sequence[Entry], hops: int) -> None:
        pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
        script = resources.files(__package__).joinpath("heatmap.js").read_text("utf-8")
        # The page lets this one script run, and no other.
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        self._page = pages.get_template("heatmap.html").render(
            entries=entries, hops=hops, shades=SHADES, script=script, digest=digest
        )

    def __str__(self) -> str:
        return self._page

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and script apart from the notebook's.
        style = "width: 100%; height: 26em; border: 0; resize: vertical"
        page = html.escape(self._page)
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'
