"""Defining ops in the sase_fast:: namespace, whose arguments are then handled by name."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .records import Named, Record, pick
from .torch_private import REAL_TYPES

# Library.define costs a few microseconds a call, and torch.library.custom_op several times that.
LIBRARY = torch.library.Library("sase_fast", "DEF")


class Op:
    """Exported programs store a schema, so it can only gain arguments, last and with defaults."""

    def __init__(self, name: str, arguments: str, returns: str) -> None:
        LIBRARY.define(f"{name}({arguments}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag,))
        self.name = name
        self.overload = getattr(torch.ops.sase_fast, name).default
        self.names = tuple(part.split()[1].partition("=")[0] for part in arguments.split(","))

    def named(self, args: Iterable[Any]) -> dict[str, Any]:
        """The dispatcher drops trailing defaults; the records' own then stand in."""
        return dict(zip(self.names, args, strict=False))

    def ordered(self, named: Named) -> list[Any]:
        return [named[name] for name in self.names]

    def register(
        self,
        real: Callable[[Named], Any],
        fake: Callable[[Named], Any],
        vmap: Callable[..., Any] | None = None,
    ) -> None:
        qualified = f"sase_fast::{self.name}"
        LIBRARY.impl(self.name, lambda *args: real(self.named(args)), "CompositeExplicitAutograd")
        torch.library.register_fake(qualified, lambda *args: fake(self.named(args)), lib=LIBRARY)
        torch.library.register_vmap(qualified, vmap or self.one_by_one, lib=LIBRARY)

    def one_by_one(self, info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
        """The vmap rule that always holds."""
        pairs = list(zip(args, dims, strict=True))
        results = [
            self.overload(*[t.select(dim, i) if isinstance(dim, int) else t for t, dim in pairs])
            for i in range(info.batch_size)
        ]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        stacked = tuple(torch.stack(parts) for parts in zip(*results, strict=True))
        return stacked, (0,) * len(stacked)


def pick_dense(record: type[Record], named: Named) -> Record:
    """The dispatcher has seen to every kind of tensor but the subclasses that it does not know."""
    plain = {
        name: t.as_subclass(Tensor) if isinstance(t, Tensor) and type(t) not in REAL_TYPES else t
        for name, t in named.items()
    }
    return pick(record, plain)


def readable(found: Record | None) -> Record:
    """A signature, or what was prepared from one."""
    if found is None:
        raise TypeError("got a sparse or nested tensor, expected dense ones")
    return found


def returned(like: Tensor, results: Iterable[Tensor | None]) -> tuple[Tensor, ...]:
    """An op's results, where shape [0] stands for None."""
    return tuple([like.new_empty(0) if t is None else t for t in results])
