"""What the launcher knows of a GPU, as Triton's active driver tells it."""

import functools
import re
from dataclasses import dataclass

import torch
import triton

from .. import maths
from ..tiles import Thresholds, Tiles, table_for, thresholds_for
from . import tuning


@dataclass
class Card:
    name: str
    index: int
    capability: int
    processors: int
    tiles: dict[str, Tiles]
    thresholds: Thresholds
    fast_tf32: bool  # whether the kernels' three TF32 products beat cuBLAS's float32 on it
    being_tuned: bool = False  # the tiles then change from call to call


def served_device_type() -> str:
    """The first use of the driver builds a small C module, and may raise anything."""
    return str(triton.runtime.driver.active.get_active_torch_device().type)


def untuned(device: torch.device) -> Card:
    if maths.INTERPRETED:  # it has no driver, and stands for a very small Hopper
        name, index, capability, processors = "interpreter", 0, 90, 1
    else:
        driver, on_cuda = triton.runtime.driver.active, device.type == "cuda"
        with torch.cuda.device(device if on_cuda else -1):
            index, capability = driver.get_current_device(), driver.get_current_target().arch
        processors = driver.utils.get_device_properties(index)["multiprocessor_count"]
        name = torch.cuda.get_device_name(index) if on_cuda else f"sm_{capability}"
    rows, thresholds = table_for(capability), thresholds_for(capability)
    fast_tf32 = bool(re.search("H[128]00", name))  # the H20 is sm_90 too, with slow tensor cores
    return Card(name, index, capability, processors, rows, thresholds, fast_tf32)


@functools.cache
def card_of(device: torch.device) -> Card:
    """With what `sase-fast tune --save` stored for it. The tuner changes it in place."""
    card = untuned(device)
    if (stored := tuning.load(card.name)) is not None:
        card.tiles, card.thresholds = card.tiles | stored.tiles, stored.thresholds
        # Without those rows, the other float32 ones were never tried on the fused route.
        card.fast_tf32 &= stored.tiles.keys() >= {*tuning.FUSED_FLOAT32}
    return card
