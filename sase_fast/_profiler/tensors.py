"""The user's own tensors: which of a file's entries they are, and the workload that they make."""

import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from .._ops.pool.call import look_up
from .._ops.pool.plain import real_tokens
from .._ops.pool.shapes import IN_A_MODULE
from .._ops.pool.types import Inputs, Request
from .tensor_files import TensorFile
from .workloads import Workload

Log = Callable[[str], None]

# Each role's names, in the order in which they are tried.
_TOKENS = "h", "features", "last_hidden_state"
_BESIDE_THE_TOKENS = {"mask": ("mask", "attention_mask"), "lengths": ("lengths",)}
_UNPROFILED = "cu_seqlens", "values"
_MAX_NAMES_LISTED = 12


def _listed(names: list[str]) -> str:
    more = len(names) - _MAX_NAMES_LISTED
    return ", ".join(names[:_MAX_NAMES_LISTED]) + f" and {more} more" * (more > 0)


def _tokens_name(file: TensorFile, key: str | None) -> str:
    if key and not file.bare:
        found = [name for name in file.names if name == key.removeprefix("/") or name == key]
    else:
        found = [name for name in _TOKENS if name in file.names][:1]
        found = found or [name for name in file.names if name.rpartition("/")[2] in _TOKENS]
        found = file.names if len(file.names) == 1 else found
    if len(found) != 1:
        cause = "several sets of tokens" if found else f"no tensor {key or 'h'!r}"
        names = _listed(found or file.names)
        raise ValueError(
            f"{file.path} has {cause}; save the tokens as h, or name them with --key: {names}"
        )
    return found[0]


def _weights_prefix(file: TensorFile, prefix: str | None) -> str:
    """What stands before ws1.weight in a whole model's state_dict."""
    layers = [re.fullmatch(r"(.*[./]|)(?:ws[12]\.weight|w[12])", name) for name in file.names]
    found = list(dict.fromkeys(layer[1] for layer in layers if layer))
    if prefix is not None:
        named = [each for each in found if each.rstrip("./") == prefix.rstrip("./")]
        if not named:
            raise ValueError(
                f"--prefix is {prefix!r}, but {file.path} has no ws1.weight under that"
            )
        return named[0]
    if len(found) > 1 and "" not in found:
        raise ValueError(
            f"{file.path} has the weights of several poolers; name one with --prefix: "
            + _listed(found)
        )
    return found[0] if len(found) == 1 else ""


def load(path: Path, key: str | None, prefix: str | None, log: Log) -> dict[str, Tensor]:
    """The file's tensors under attention_pool's names. `key` names the one that is h."""
    with closing(TensorFile(path)) as file:
        tokens, prefix = _tokens_name(file, key), _weights_prefix(file, prefix)
        group, others = re.sub("[^/]*$", "", tokens), [n for n in file.names if n != tokens]
        if unprofiled := [name for name in _UNPROFILED if group + name in others]:
            raise ValueError(
                f"{path} has {unprofiled[0]}; only padded batches that pool h are profiled"
            )
        tried = {
            role: [place + name for place in (group, "") for name in names]
            for role, names in _BESIDE_THE_TOKENS.items()
        }
        tried |= {role: [prefix + role, prefix + name] for role, name in IN_A_MODULE.items()}
        chosen = {"h": tokens}
        for role, names in tried.items():
            if present := [name for name in names if name in others]:
                chosen[role] = present[0]
        if "lengths" in chosen and chosen.get("mask", "").endswith("attention_mask"):
            del chosen["mask"]  # a tokenizer may give both
        log(f"read from {path}: {', '.join(chosen.values())}")
        if unread := [name for name in others if name not in chosen.values()]:
            known = ["mask", "attention_mask", "lengths", *IN_A_MODULE, "ws1.weight and the like"]
            log(f"not read: {_listed(unread)}; beside the tokens it reads {', '.join(known)}")
        return {role: file.tensor(name) for role, name in chosen.items()}


def _mask(given: Tensor, h: Tensor) -> Tensor:
    """As bool, and without the axes of size 1 that a model broadcasts it along."""
    if given.is_floating_point():
        additive = not given.any() or bool(((given != 0) & (given != 1)).any())
    else:  # token ids with 0 for padding serve too
        additive = given.is_signed() and bool((given < 0).any())
    if additive:
        raise ValueError(
            "the mask is not made of ones for real tokens and zeros for padding; "
            "if it is additive, save `mask == 0`"
        )
    given = given != 0
    same = [size for size in given.shape if size != 1] == [n for n in h.shape[:-1] if n != 1]
    return given.reshape(h.shape[:-1]) if same else given


def _must_be_channels_first(given: dict[str, Tensor]) -> bool:
    """Only the weights' d or the mask's n can tell."""
    *batch, first, last = given["h"].shape
    if "w1" in given:
        return given["w1"].shape[-1:] == (first,) != (last,)
    rows = batch[0] if batch else 1
    return "mask" in given and given["mask"].numel() == rows * last != rows * first


def describe(given: dict[str, Tensor], base: Workload) -> tuple[Workload, dict[str, Tensor]]:
    """The workload that these tensors make, and the tensors batched and checked."""
    h = given["h"]
    if h.dim() not in (2, 3) or not h.numel() or not h.is_floating_point():
        raise ValueError(f"h is {h.dtype} {list(h.shape)}, expected floats [B, n, d] or [n, d]")
    if base.channels_first and "w1" in given and _must_be_channels_first(given | {"h": h.mT}):
        raise ValueError(f"got --channels-first, though h, {list(h.shape)}, ends in the weights' d")
    if base.channels_first or _must_be_channels_first(given):
        base, h = replace(base, channels_first=True), h.mT
    weights = {name: given[name].to(h.dtype) for name in IN_A_MODULE if name in given}
    da = next((weights[name].shape[-1:] for name in ("w2", "b1") if name in weights), ())
    w1 = weights.get("w1", h.new_empty(*da or [base.da], h.shape[-1]))
    w2 = weights.get("w2", h.new_empty(base.r, *w1.shape[:1]))
    mask = _mask(given["mask"], h) if "mask" in given else None
    x = Inputs(h=h, mask=mask, lengths=given.get("lengths"), **weights)
    x, _, _ = look_up(x._replace(w1=w1, w2=w2), Request(backend="reference"))
    mask = real_tokens(x)
    (batch, n, d), (r, units) = x.h.shape, w2.shape
    workload = replace(base, batch=batch, n=n, d=d, da=units, r=r, gated=base.gated or x.gated)
    return workload, {"h": x.h, **weights} | ({} if mask is None else {"mask": mask})
