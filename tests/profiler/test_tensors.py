"""`sase-fast profile --tensors`: the case that is timed is the one in the file."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from commands import fails, succeeds
from safetensors.torch import save_file
from torch.testing import assert_close

from sase_fast._profiler import measure
from sase_fast._profiler.tensor_files import TensorFile

QUICK = "profile", "--rounds", 1
H, W1, W2 = (torch.randn(shape) for shape in ((2, 9, 4), (8, 4), (5, 8)))
MASK = torch.arange(9) < torch.tensor([[9], [3]])


def runs():
    return json.loads(Path("out.json").read_bytes())["runs"]


def save(given, name):
    if name.endswith("h5"):
        with h5py.File(name, "w") as file:
            for key, t in given.items():
                file.create_dataset(key, data=np.asarray(t), compression="gzip")
    elif name.endswith("npz"):
        np.savez_compressed(name, **given)
    else:
        (torch.save if name.endswith("pt") else save_file)(given, name)


@pytest.fixture
def timed(monkeypatch):
    """Profiles a file of these tensors, and returns the problem that was measured."""
    problems, setting = [], measure.setting
    monkeypatch.setattr(
        measure, "setting", lambda p, *more: problems.append(p) or setting(p, *more)
    )

    def profile(given, *flags, name="x.pt"):
        save(given, name)
        succeeds(*QUICK, "--tensors", name, "--json", "out.json", *flags)
        assert runs()[0]["errors"]["M"] < 1e-5
        return problems[-1]

    return profile


@pytest.mark.parametrize("name", ["[b]x.pt", "x.safetensors", "x.npy", "x.npz", "x.h5"])
def test_the_users_tensors(name):
    given = {
        "h": torch.randn(2, 9, 4),
        "lengths": torch.tensor([9, 3]),
        "ws2.weight": torch.randn(5, 8),
    }
    if name.endswith("npy"):
        np.save(name, np.asfortranarray(given["h"][0].numpy().astype(">f8")))
    else:
        save(given, name)
    assert name in succeeds(
        *QUICK, "--tensors", name, "--json", "out.json", "--trace", "trace.json"
    )
    (run,) = runs()
    assert (run["tokens"], run["workload"]["r"]) == ((9, 30) if name.endswith("npy") else (12, 5))
    assert "sase_fast::pool" in Path("trace.json").read_text()


class Marker:
    def __reduce__(self):
        return open, ("marker", "w")


def test_a_file_from_before_torch_1_6():
    torch.save({"h": H}, "x.pt", _use_new_zipfile_serialization=False)
    assert_close(TensorFile(Path("x.pt")).tensor("h"), H)
    torch.save({"h": H, "where": Path("a")}, "x.pt", _use_new_zipfile_serialization=False)
    assert "never loaded" in fails(*QUICK, "--tensors", "x.pt")


@pytest.mark.parametrize("name", ["x.pt", "x.safetensors", "x.npy", "x.h5"])
def test_a_git_lfs_pointer_is_named(name):
    Path(name).write_text("version https://git-lfs.github.com/spec/v1\nsize 12345\n")
    assert "it is a Git LFS pointer" in fails(*QUICK, "--tensors", name)


def test_no_file_runs_code():
    torch.save({"h": Marker()}, "x.pt")
    np.save("x.npy", np.array([Marker()]))
    np.savez("x.npz", h=np.array([Marker()]))
    assert "cannot read x.npz" in fails("profile", "--tensors", "x.npz")
    assert "never loaded" in fails("profile", "--tensors", "x.pt")
    assert "cannot read x.npy" in fails("profile", "--tensors", "x.npy")
    assert not Path("marker").exists()


@pytest.mark.parametrize("group", ["", "slide 1/"])
def test_a_slide(timed, group):
    given = {"features": H[0].half(), "coords": np.zeros((9, 2), int), "id": np.array([b"a"])}
    p = timed({group + name: t for name, t in given.items()}, name="x.h5")
    assert_close(p.h, H[:1].half().float())


@pytest.mark.parametrize("name", ["mask", "attention_mask"])
@pytest.mark.parametrize(
    "mask", [MASK.long(), MASK.float(), MASK[:, :, None], MASK[:, None].half(), MASK[:, None, None]]
)
def test_masks_as_models_hold_them(timed, name, mask):
    assert_close(timed({"last_hidden_state": H, name: mask}).mask, MASK)


def test_none_is_no_mask_and_lengths_may_be_a_tuple(timed):
    assert_close(timed({"h": H, "mask": None, "lengths": (9, 3)}).mask, MASK)


@pytest.mark.parametrize(
    ("others", "flags"),
    [
        ({"pool.ws1.weight": W1, "pool.ws2.weight": W2, "experts.gate.weight": W2}, []),
        ({"state_dict": {"module.pool.ws1.weight": W1, "module.pool.ws2.weight": W2}}, []),
        ({"a.ws1.weight": -W1, "b.ws1.weight": W1, "b.ws2.weight": W2}, ["--prefix", "b"]),
        ({"w1": W1, "w2": W2}, ["--hops", 5, "--attention-dim", 8, "--batch", 2]),
    ],
)
def test_weights_under_a_prefix(timed, others, flags):
    assert_close(timed({"h": H, **others}, *flags).weights, {"w1": W1, "w2": W2})


@pytest.mark.parametrize(
    ("others", "flags"), [({}, ["--channels-first"]), ({"w1": W1}, []), ({"mask": MASK}, [])]
)
def test_channels_first_tokens_keep_their_layout(timed, others, flags):
    p = timed({"h": H.mT.contiguous(), **others}, *flags, "--activation", "relu")
    assert_close(p.h, H)
    assert p.h.mT.is_contiguous()
    assert runs()[0]["workload"]["activation"] == "relu"


@pytest.mark.parametrize(
    ("given", "flags", "message"),
    [
        ({"w2": W2}, ["--hops", 2], "got --hops 2, though x.pt has 5"),
        ({"w1": W1}, ["--attention-dim", 3], "got --attention-dim 3, though x.pt has 8"),
        ({"w2": W2}, ["--attention-dim", 3], "got --attention-dim 3, though x.pt has 8"),
        ({}, ["--length", 4], "got --length 4, though x.pt has 9"),
        ({"mask": MASK}, ["--padding", 0.5], "has a mask or lengths of its own"),
        ({"mask": ~MASK * -1e4}, [], "if it is additive"),
        ({"mask": torch.zeros(2, 9)}, [], "if it is additive"),
        ({"a.ws1.weight": W1, "b.ws1.weight": W1}, [], "--prefix: a., b."),
        ({"a.ws1.weight": W1}, ["--prefix", "c"], "no ws1.weight under that"),
        ({"mask": "all"}, [], "mask in x.pt is of type str"),
        ({"attention_mask": ~MASK * -10000}, [], "if it is additive"),
        ({"w1": W1}, ["--channels-first"], "got --channels-first, though"),
        ({}, ["--key", "x"], "no tensor 'x'"),
    ],
)
def test_what_is_contradictory_or_unclear_is_refused(given, flags, message):
    save({"h": H, **given}, "x.pt")
    assert message in fails("profile", "--tensors", "x.pt", *flags)


def test_a_dataset_that_cannot_fit_is_not_read():
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("features", (2**30, 2**12), "f4", chunks=(4, 4))
    assert "16,384.0 GiB of memory" in fails("profile", "--tensors", "x.h5")
