"""The entries of a file of tensors. No format is read in a way that could run code."""

import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import _memory
from .._file_kinds import START, ZIP, wrong_kind

ENDINGS = ".npy, .npz, .h5, .pt or .safetensors"


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise
    except pickle.UnpicklingError:
        raise ValueError(
            f"{path} holds objects other than tensors, which are never loaded"
        ) from None
    except Exception as error:  # each reader has its own kinds
        raise ValueError(f"cannot read {path}: {error}") from None


def _open(path: Path) -> Any:
    """Maps the file where its format allows, so that a size which cannot fit is refused at once."""
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        start = file.read(START)
    if kind := wrong_kind(start, zip_expected=True):
        raise ValueError(f"it is {kind}")
    if suffix in (".npy", ".npz"):
        import numpy

        return numpy.load(path, mmap_mode="c", allow_pickle=False)
    if suffix in (".h5", ".hdf5", ".hdf"):
        import h5py

        return h5py.File(path, "r")
    if suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    if suffix in (".pt", ".pth"):
        zipped = start.startswith(ZIP)  # as since torch 1.6; the earlier form cannot be mapped
        if not zipped and not start.startswith(pickle.PROTO):
            raise ValueError("it was not written by torch.save")
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    raise ValueError(f"expected a name that ends in {ENDINGS}")


class TensorFile:
    """An entry is read on demand. One in a group or an inner dict is named group/name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._places: dict[str, tuple[Mapping[Any, Any], Any]] = {}
        with _naming(path):
            content = self._content = _open(path)
            self.bare = hasattr(content, "shape")  # one tensor, with no name
            if not self.bare and not isinstance(content, Mapping):
                raise ValueError(
                    f"it holds a {type(content).__name__}, expected a tensor or a dict"
                )
            self._add({"h": content} if self.bare else content, "")
        self.names = list(self._places)

    def _add(self, group: Mapping[Any, Any], prefix: str) -> None:
        flat = self.path.suffix.lower() == ".npz"  # and looking at an entry there would read it
        for key in group:
            if not flat and isinstance(group.get(key), Mapping):
                self._add(group[key], f"{prefix}{key}/")
            elif flat or group.get(key) is not None:
                self._places[f"{prefix}{key}"] = group, key

    def close(self) -> None:
        if hasattr(self._content, "close"):
            self._content.close()

    def tensor(self, name: str) -> Tensor:
        group, key = self._places[name]
        with _naming(self.path):
            value = group[key]
            if isinstance(value, list | tuple) and all(isinstance(n, int) for n in value):
                value = torch.tensor(value)
            elif hasattr(value, "shape") and not isinstance(value, Tensor):
                if value.nbytes > _memory.available(torch.device("cpu")):
                    size = f"{value.nbytes / _memory.GIB:,.1f} GiB"
                    raise ValueError(f"{name} needs {size} of memory, which is more than is free")
                if value.dtype.kind not in "biuf":
                    raise ValueError(f"{name} holds {value.dtype}, expected numbers")
                value = torch.from_numpy(
                    value[...].astype(value.dtype.newbyteorder("="), copy=False)
                )
        if not isinstance(value, Tensor):
            raise ValueError(
                f"{name} in {self.path} is of type {type(value).__name__}, expected a tensor"
            )
        if value.is_meta:
            raise ValueError(f"{name} in {self.path} is a meta tensor, and has no data")
        return value
