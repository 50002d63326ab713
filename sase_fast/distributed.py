"""Sequence parallelism: each rank pools its own tokens, and only partial results travel."""

from typing import Any, Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor

from ._ops.pool.call import look_up
from ._ops.pool.in_parts import (
    after_global_hooks,
    merged_result,
    pool_part,
    require_plain_module,
)
from ._ops.pool.module import StructuredSelfAttention
from ._ops.pool.partial import Partial, shares, weighted

__all__ = ["sequence_parallel_pool"]

_FAILED = -1


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, t: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = t.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grad, ctx.group), None


def _from_each_rank(t: Tensor, group: Any) -> Tensor:
    """[ranks, ...]. A sum of one term and zeros is exact, and has the gradient of a gather."""
    rank, zeros = dist.get_rank(group), torch.zeros_like(t)
    rows = [t if i == rank else zeros for i in range(dist.get_world_size(group))]
    return _SumOverRanks.apply(torch.stack(rows), group)  # type: ignore[no-any-return]


def _device_of(group: Any) -> torch.device:
    """One that the group can send from, which a refused h may not tell."""
    kinds = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    return torch.device(kinds[0], torch.accelerator.current_device_index())


def _agree(part: Partial | None, device: torch.device, group: Any) -> None:
    """Collectives of unequal sizes abort or hang, so all ranks learn of a mismatch first.

    A rank that has failed takes part too, with no partial result, and then raises its own error.
    """
    names = ["B", "hops", "width", "return_penalty", "need for gradients"]
    names += ["bytes per number", "use of the CPU"]
    mine = [_FAILED] * len(names)
    if part is not None:
        m = part.m
        mine = [*m.shape, part.gram is not None, m.requires_grad, m.itemsize, m.is_cpu]
    columns = _from_each_rank(torch.tensor(mine, device=device), group).t().tolist()
    if part is None:
        return
    if failed := [rank for rank, size in enumerate(columns[0]) if size == _FAILED]:
        raise RuntimeError(f"the pooling failed on the group's ranks {failed}; see their errors")
    for name, values in zip(names, columns, strict=True):
        if len(set(values)) > 1:
            raise ValueError(f"{name} is {values} by rank, expected the same on every rank")


@overload
def sequence_parallel_pool(
    module: StructuredSelfAttention,
    h: Tensor,
    mask: Tensor | None = None,
    *,
    group: "dist.ProcessGroup | None" = None,
    return_penalty: Literal[False] = False,
) -> Tensor: ...
@overload
def sequence_parallel_pool(
    module: StructuredSelfAttention,
    h: Tensor,
    mask: Tensor | None = None,
    *,
    group: "dist.ProcessGroup | None" = None,
    return_penalty: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@overload
def sequence_parallel_pool(
    module: StructuredSelfAttention,
    h: Tensor,
    mask: Tensor | None = None,
    *,
    group: "dist.ProcessGroup | None" = None,
    return_penalty: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...
def sequence_parallel_pool(
    module: StructuredSelfAttention,
    h: Tensor,
    mask: Tensor | None = None,
    *,
    group: "dist.ProcessGroup | None" = None,
    return_penalty: bool = False,
) -> Any:
    """What ``module`` would give for every rank's tokens together, on every rank.

    ``h`` is this rank's slice of the tokens, of any length, zero included. Every rank of ``group``
    makes the call, with the same weights, and runs backward if any does.

    Gradients are those of the sum of the ranks' losses. With the same loss on every rank, the mean
    of the weight gradients over ranks, which DDP takes, is the single-process gradient, and the
    gradient of ``h`` is the number of ranks times its single-process value.
    """
    if dist.get_rank(group) < 0:
        raise ValueError("this process is not a member of group")
    part, device = None, _device_of(group)
    try:
        require_plain_module(module)
        if device.type == (home := next(module.parameters(), h).device).type:
            device = home  # the caller need not have made it the current one
        given, layers = module._inputs(h, mask)
        x, plan, run = look_up(given, module._request(penalty=return_penalty, partial=True), layers)
        part = pool_part(module, given.h, x, run, layers)
    finally:
        _agree(part, device, group)

    statistics = _from_each_rank(torch.stack([part.max, part.sum]), group)
    peak, total, by_rank = shares(*statistics.unbind(1))
    m, gram = weighted(part.m, part.gram, by_rank[dist.get_rank(group)])
    terms = m if gram is None else torch.cat([m, gram], 2)
    summed = _SumOverRanks.apply(terms.to(part.m.dtype), group)
    m, gram = summed[:, :, : m.shape[2]], None if gram is None else summed[:, :, m.shape[2] :]
    whole = Partial(m=m, max=peak, sum=total, gram=gram)
    return after_global_hooks(module, merged_result(whole, plan.dtype, plan.one_sequence))
