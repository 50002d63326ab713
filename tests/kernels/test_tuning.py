"""`sase-fast tune`, and the file that it stores."""

import json
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from commands import fails, succeeds

from sase_fast._profiler import timing
from sase_fast._profiler.workloads import WORKLOADS, Workload

pytest.importorskip("triton")

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def cards(tmp_path, monkeypatch):
    from sase_fast.kernels.launch import card

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    card.card_of.cache_clear()
    yield card
    card.card_of.cache_clear()


@pytest.mark.slow
def test_what_is_saved_is_what_later_runs_use(cards, monkeypatch, tmp_path):
    from sase_fast.kernels import tiles

    from sase_fast._profiler import tuner

    tiny = Workload("tiny", 1, 20, 8, 8, 2)
    monkeypatch.setitem(WORKLOADS, "tiny", tiny)
    monkeypatch.setattr(tiles, "CHOICES", {"tokens": (32,)})
    for name, value in {"MIN_GAIN": 0, "WIDTHS": [tiny], "HOPS": [], "LARGEST": []}.items():
        monkeypatch.setattr(tuner, name, value)
    monkeypatch.setattr(tuner, "ROWS", {kind: tuner.ROWS[kind] for kind in ("long", "short")})
    monkeypatch.setattr(timing, "BURST", 1e-6)
    command = "tune", "--device", DEVICE.type, "--workload", "tiny"

    assert '"short": Tiles(32,' in succeeds(*command)
    assert not list(tmp_path.iterdir())
    assert "saved in" in succeeds(*command, "--save")
    assert cards.card_of(DEVICE) == cards.untuned(DEVICE)

    cards.card_of.cache_clear()
    tuned, shipped = cards.card_of(DEVICE), cards.untuned(DEVICE)
    assert tuned.tiles == shipped.tiles | {"short": shipped.tiles["short"]._replace(tokens=32)}
    assert tuned.thresholds == (0, tiles.NO_LIMIT)


@pytest.mark.parametrize(
    ("variable", "folder"), [("", "{home}/.cache"), ("{home}/c", "{home}/c"), ("c", "c")]
)
def test_where_the_file_is(variable, folder, monkeypatch, tmp_path):
    from sase_fast.kernels.launch import tuning

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", variable.format(home=tmp_path))
    expected = Path(folder.format(home=tmp_path), "sase-fast/NVIDIA-H100-PCIe.json")
    assert tuning.path_for("NVIDIA H100 PCIe") == expected


def test_a_user_with_no_home_gets_the_shipped_tiles(cards, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", Mock(side_effect=KeyError))
    assert cards.card_of(DEVICE) == cards.untuned(DEVICE)
    assert "set XDG_CACHE_HOME" in fails("tune", "--device", DEVICE.type, "--save")


def edited(change):
    def damage(data):
        content = json.loads(data)
        change(content)
        return json.dumps(content).encode()

    return damage


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:50], "line"),
        (lambda data: b"", "line"),
        (lambda data: b"\xff\xfe\xfd", "codec"),
        (lambda data: b"[]", "list"),
        (edited(lambda c: c.update(format=2)), "format is 2"),
        (edited(lambda c: c.update(card="another")), "for 'another'"),
        (edited(lambda c: c["tiles"].pop("long")), "no 'long'"),
        (edited(lambda c: c["tiles"]["long"].update(tokens=100)), "tokens 100"),
        (edited(lambda c: c["thresholds"].update(most_fused_width="9")), "whole number"),
    ],
)
def test_a_damaged_file_warns_and_is_ignored(cards, damage, cause):
    from sase_fast.kernels.launch import tuning

    shipped = cards.untuned(DEVICE)
    path = tuning.save(shipped.name, tuning.Tuning(shipped.tiles, type(shipped.thresholds)(1, 1)))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(RuntimeWarning, match=f"ignores .*{path.name}: .*{cause}"):
        assert cards.card_of(DEVICE) == shipped


def test_a_file_without_the_fused_float32_rows_keeps_float32_split(cards, monkeypatch):
    from sase_fast.kernels.launch import tuning

    shipped = replace(cards.untuned(DEVICE), fast_tf32=True)
    monkeypatch.setattr(cards, "untuned", lambda _: replace(shipped))
    rows = {kind: row for kind, row in shipped.tiles.items() if kind not in tuning.OPTIONAL}
    tuning.save(shipped.name, tuning.Tuning(rows, shipped.thresholds))
    assert cards.card_of(DEVICE) == replace(shipped, fast_tf32=False)


def test_a_file_without_other_later_rows_gets_the_shipped_ones(cards, monkeypatch):
    from sase_fast.kernels.launch import tuning

    shipped = replace(cards.untuned(DEVICE), fast_tf32=True)
    monkeypatch.setattr(cards, "untuned", lambda _: replace(shipped))
    rows = {k: row for k, row in shipped.tiles.items() if k not in ("projection", "scores")}
    tuning.save(shipped.name, tuning.Tuning(rows, shipped.thresholds))
    assert cards.card_of(DEVICE) == shipped
