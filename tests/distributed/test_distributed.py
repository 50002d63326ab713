"""Real processes on gloo over loopback."""

import copy
import multiprocessing
import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from sase_fast import StructuredSelfAttention
from sase_fast._ops.pool.launchers import cpp
from sase_fast.distributed import sequence_parallel_pool

TIMEOUT = 5


def _enter(body, rank, world, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), world, rank)
    body(rank, world)
    os._exit(0)  # a group that lost a rank cannot be shut down in order


def run_ranks(body, world, folder):
    context = multiprocessing.get_context("spawn")
    ranks = [
        context.Process(target=_enter, args=(body, rank, world, folder / "store"))
        for rank in range(world)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(180)
        process.kill()
    assert [process.exitcode for process in ranks] == [0] * world


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(6, 6)
        self.pool = StructuredSelfAttention(6, 5, 4, bias=True, gated=True, backend="cpp")
        nn.init.normal_(self.pool.ws2.weight, std=5)

    def forward(self, h, mask, parallel=False, group=None):
        h = self.encode(h)
        if parallel:
            return sequence_parallel_pool(self.pool, h, mask, group=group, return_penalty=True)
        return self.pool(h, mask, return_penalty=True)


def example():
    mask = torch.rand(6, 50) < 0.7
    mask[1], mask[2, :20] = False, False
    return Model(), torch.randn(6, 50, 6, requires_grad=True), mask


def backward(outputs):
    (outputs[0].square().sum((1, 2)) + outputs[1]).mean().backward()
    return outputs


def gradients(model):
    return [p.grad for p in model.parameters()]


def _with_the_modules_precision(rank, world):
    cpp.always_int16 = True
    model, h, mask = example()
    for precision in ("auto", "tf32"):
        model.pool.precision = precision
        backward(model(h[:, rank::world], mask[:, rank::world], parallel=True))
        assert (cpp.extension.take_int16_counts()[0] > 0) == (precision == "tf32")


@pytest.mark.slow
def test_ranks_follow_the_modules_precision(tmp_path):
    run_ranks(_with_the_modules_precision, 2, tmp_path)


def _sequence_parallel(rank, world):
    alone, h, mask = example()
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    mine = [slice(0, 7), slice(7, 7), slice(7, 50)][rank]
    my_h = h[:, mine].detach().requires_grad_()
    for _ in range(2):  # DDP reports an unused parameter on the second step
        assert_close(backward(model(my_h, mask[:, mine], True)), backward(alone(h, mask)))
    assert_close(gradients(model), gradients(alone))
    assert_close(my_h.grad, world * h.grad[:, mine])

    assert_close(sequence_parallel_pool(alone.pool, h[0, mine]), alone.pool(h[0]))
    half = copy.deepcopy(alone.pool).bfloat16()
    assert_close(sequence_parallel_pool(half, my_h.bfloat16()), half(h.bfloat16()))
    with pytest.raises(ValueError, match=r"B is \[1, 2, 3\] by rank"):
        sequence_parallel_pool(alone.pool, h[: rank + 1])
    with pytest.raises(TypeError, match="DistributedDataParallel"):
        sequence_parallel_pool(model, h)
    refused = [
        ((alone.pool, h[:, :, :5]), ValueError, "expected"),
        ((alone.pool, h, mask.float()), TypeError, "mask is"),
        ((alone.pool, None), TypeError, "h is"),
        ((model, h), TypeError, "DistributedDataParallel"),
    ]
    for wrong, error, message in refused:  # on rank 1 alone, and the group stays usable
        if rank != 1:
            wrong, error, message = (alone.pool, h), RuntimeError, r"failed on .* ranks \[1\]"
        with pytest.raises(error, match=message):
            sequence_parallel_pool(*wrong)
    group = dist.new_group([1, 2])
    if rank:
        assert_close(alone(my_h, mask[:, mine], True, group), alone(h[:, 7:], mask[:, 7:]))
    dist.barrier()


def _data_parallel(rank, world):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    alone, h, mask = example()
    ddp, sharded = nn.parallel.DistributedDataParallel(copy.deepcopy(alone)), copy.deepcopy(alone)
    for part in (sharded.pool, sharded):
        fully_shard(part, mesh=init_device_mesh("cpu", (world,)))
    for _ in range(2):
        backward(alone(h, mask))
        for model in (ddp, sharded):
            backward(model(h[rank::world], mask[rank::world]))
    assert_close(gradients(ddp), gradients(alone))
    assert_close([g.full_tensor() for g in gradients(sharded)], gradients(alone))
    dist.barrier()


def _losing_ranks(rank, world):
    model, h, mask = example()
    dist.barrier()
    groups = [dist.new_group([0, other], timeout=timedelta(seconds=TIMEOUT)) for other in (1, 2)]
    survivors = dist.new_group([0, 2])
    if rank == 1:  # dies between forward and backward
        model(h, mask, True, groups[0])
        return
    if rank == 0:
        outputs = model(h, mask, True, groups[0])
        with pytest.raises(RuntimeError):
            backward(outputs)
        with pytest.raises(RuntimeError, match=f"Timed out waiting {TIMEOUT}000ms"):
            model(h, mask, True, groups[1])
    # Rank 2 stalls here, alive, until rank 0 has given up on it. Only the timeout frees them.
    dist.barrier(survivors)


@pytest.mark.parametrize(
    ("body", "world"), [(_sequence_parallel, 3), (_data_parallel, 2), (_losing_ranks, 3)]
)
@pytest.mark.slow
def test_ranks(body, world, tmp_path):
    run_ranks(body, world, tmp_path)
