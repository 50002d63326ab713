"""The page of heat maps."""

import base64
import hashlib
import html
import re
import shutil
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import fails
from texts import TINY, tiny

from sase_fast.text import _heatmap, train
from sase_fast.text._vocabulary import spans


def test_markup_stays_text_and_the_page_has_all_of_it():
    texts = ['<script>alert("x")</script> &amp; {{ 1 }}  é\n好', "", "a"]
    view = train(texts, ["<b>", "<i>", "<b>"], TINY, progress=False).heatmap(texts)
    page = str(view)
    assert not re.search("<b>|<i>|https?:", page)
    shown = re.findall(r'(?s)<p dir="auto".*?>(.*?)</p>', page)
    assert [html.unescape(re.sub("<.*?>", "", text)) for text in shown] == texts
    assert html.unescape(re.search(r'(?s)srcdoc="(.*?)"', view._repr_html_())[1]) == page

    (script,) = re.findall(r"(?s)<script>(.*?)</script>", page)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    assert f"script-src 'sha256-{digest}'" in page


def test_a_passage_holds_every_hops_shades():
    attention = torch.tensor([[0.8, 0.2, 0.0], [0.0, 0.3, 0.7]])
    passage = _heatmap.passage("a b, ", spans("a b, "), attention)
    assert passage.markup == "<u class=j>a</u> <u class=f>b</u><u class=i>,</u> "
    assert passage.peak == pytest.approx(0.4)
    table = np.frombuffer(zlib.decompress(base64.b64decode(passage.table)), np.uint8)
    assert table.reshape(3, 3).tolist() == [[255, 159, 223], [10, 2, 0], [0, 4, 10]]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_shows_each_hops_shades():
    attention = torch.tensor([[0.8, 0.2, 0.0], [0.0, 0.3, 0.7]])
    entry = _heatmap.Entry("x", 1.0, [_heatmap.passage("a b c", spans("a b c"), attention)])
    page = Path("page.html").resolve()
    page.write_text(str(_heatmap.Heatmap([entry], 2)).replace("<details>", "<details open>"))
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --dump-dom"
    command = ["chromium", *flags.split(), "--virtual-time-budget=60000", page.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    hops = [re.findall(r'<u class="(\w?)"', hop) for hop in re.findall("<li>.*?</li>", shown)]
    assert hops == [["j", "b", ""], ["", "d", "j"]]


def test_thirty_hops_take_few_bytes_a_token():
    text = "word " * 1000
    passage = _heatmap.passage(text, spans(text), torch.randn(30, 1000).softmax(1))
    assert len(passage.markup) + len(passage.table) < 40_000


@pytest.mark.parametrize(
    ("content", "limit"),
    [("a\n" * 20_001, "20,000 texts"), (("a " * 100_000 + "\n") * 11, "1,000,000 tokens")],
    ids=["texts", "tokens"],
)
def test_a_page_has_a_limit(content, limit):
    tiny().save("m")
    Path("a.txt").write_text(content)
    assert f"up to {limit}" in fails("heatmap", "m", "a.txt", "--out", "page.html")
    assert not Path("page.html").exists()
