"""The user's own tensors, from a file. No format is read in a way that could run code."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._api.prepare import Request, prepare
from .._backends.plain import real_tokens
from .._terms.inputs import Inputs
from .workloads import Workload

_WEIGHTS = {
    "ws1.weight": "w1",
    "ws2.weight": "w2",
    "ws1.bias": "b1",
    "ws2.bias": "b2",
    "gate.weight": "gate_weight",
    "gate.bias": "gate_bias",
}
_KNOWN = ("h", "mask", "lengths", *_WEIGHTS.values())


def _read(path: Path) -> Any:
    """Maps the file rather than loading it, so that a size which cannot fit is refused at once."""
    suffix = path.suffix.lower()
    if suffix == ".npy":
        import numpy

        array = numpy.load(path, mmap_mode="c", allow_pickle=False)
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    if suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    if suffix in (".pt", ".pth"):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    raise ValueError("expected a name that ends in .npy, .pt or .safetensors")


def load(path: Path, key: str | None, say: Callable[[str], None]) -> dict[str, Tensor]:
    """The file's tensors under attention_pool's names. `key` names the one that is h."""
    try:
        content = _read(path)
    except ImportError:
        raise
    except pickle.UnpicklingError:
        raise ValueError(
            f"{path} holds objects other than tensors, which are never loaded"
        ) from None
    except Exception as error:  # each reader has its own kinds
        raise ValueError(f"cannot read {path}: {error}") from None
    if isinstance(content, Tensor):
        return {"h": content}
    if not isinstance(content, Mapping):
        raise ValueError(f"{path} holds a {type(content).__name__}, expected a tensor or a dict")

    key = key or (next(iter(content)) if len(content) == 1 else "h")
    if key not in content:
        names = ", ".join(map(str, content))
        raise ValueError(f"{path} has no tensor {key!r}; name the tokens with --key: {names}")
    named = {_WEIGHTS.get(name, name): value for name, value in content.items() if name != key}
    named["h"] = content[key]
    if unprofiled := [name for name in ("cu_seqlens", "values") if name in named]:
        raise ValueError(
            f"{path} has {unprofiled[0]}; only padded batches that pool h are profiled"
        )
    if unread := [str(name) for name in named if name not in _KNOWN]:
        say(f"not read from {path}: {', '.join(unread)}; the names read are {', '.join(_KNOWN)}")
    lengths = named.get("lengths")
    if isinstance(lengths, list) and all(isinstance(n, int) and abs(n) < 2**62 for n in lengths):
        named["lengths"] = torch.tensor(named["lengths"])
    for name in named.keys() & _KNOWN:
        if not isinstance(named[name], Tensor):
            raise ValueError(
                f"{name} in {path} is a {type(named[name]).__name__}, expected a tensor"
            )
        if named[name].is_meta:
            raise ValueError(f"{name} in {path} is a meta tensor, and has no data")
    return {name: named[name] for name in _KNOWN if name in named}


def describe(given: dict[str, Tensor], base: Workload) -> tuple[Workload, dict[str, Tensor]]:
    """The workload that these tensors make, and the tensors batched and checked."""
    h = given["h"]
    if h.dim() not in (2, 3) or not h.numel() or not h.is_floating_point():
        raise ValueError(f"h is {h.dtype} {list(h.shape)}, expected floats [B, n, d] or [n, d]")
    weights = {name: given[name].to(h.dtype) for name in _WEIGHTS.values() if name in given}
    w1 = weights.get("w1", h.new_empty(base.da, h.shape[-1]))
    w2 = weights.get("w2", h.new_empty(base.r, *w1.shape[:1]))
    x = Inputs(h=h, mask=given.get("mask"), lengths=given.get("lengths"), **weights)
    x, _ = prepare(x._replace(w1=w1, w2=w2), Request(backend="reference"))
    mask = real_tokens(x)
    (batch, n, d), (r, da) = x.h.shape, w2.shape
    workload = replace(base, batch=batch, n=n, d=d, da=da, r=r, gated=base.gated or x.gated)
    return workload, {"h": x.h, **weights} | ({} if mask is None else {"mask": mask})
