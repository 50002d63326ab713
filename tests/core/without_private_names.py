"""Imports the package as a torch without some private names would have it, and uses it.

Usage: without_private_names.py each | all

torch itself needs most of these names, so they are back once the package has been imported.
"""

import os
import pkgutil
import sys
import traceback
import warnings
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest
import torch
import torch._dynamo  # once, and not in each child
from torch import nn
from torch.testing import assert_close

OF_A_MODULE = "_forward_hooks", "_backward_pre_hooks", "_modules", "_parameters"


def in_a_child(function, *args):
    """Whether it succeeds. The package is imported afresh in each."""
    if (child := os.fork()) == 0:
        try:
            function(*args)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        sys.stdout.flush()
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0


@contextmanager
def hidden(name):
    if name in OF_A_MODULE:
        make = nn.Module.__init__
        with patch.object(nn.Module, "__init__", lambda m: (make(m), vars(m).pop(name))[0]):
            yield
        return
    resolve = pkgutil.resolve_name
    with patch.object(
        pkgutil, "resolve_name", lambda path: resolve(path + "_gone" * (path == name))
    ):
        yield


def names_that_it_asks_for():
    reader, writer = os.pipe()

    def ask():
        with patch.object(pkgutil, "resolve_name", wraps=pkgutil.resolve_name) as asked:
            import sase_fast  # noqa: F401
        os.write(writer, " ".join(call.args[0] for call in asked.call_args_list).encode())

    assert in_a_child(ask)
    return [*os.read(reader, 1 << 16).decode().split(), *OF_A_MODULE]


def by_hand(pool, h, mask):
    a = pool.ws2(pool.ws1(h).tanh()).mT.masked_fill(~mask[..., None, :], -torch.inf).softmax(-1)
    return a @ h, a


def use(names):
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(hidden(name))
        import sase_fast
    assert len(sase_fast._core.torch_private.missing) == len(names)

    pool = sase_fast.StructuredSelfAttention(6, 5, 3)
    h, mask = torch.randn(2, 7, 6, requires_grad=True), torch.arange(7) < torch.tensor([[7], [3]])
    route = sase_fast.get_route(pool, h)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        pool(h), pool(h[0])
    assert len(seen) == (route.name == "plain")
    assert route.name == "fused" or names[0].rpartition(":")[2] in route.reason or names[1:]
    print(route.name, *names[:1])

    def ours(pool, h, mask):
        return pool(h, mask, return_attention=True)

    def uses(call):
        m, a = call(pool, h, mask)
        results = [m, a, *torch.autograd.grad(m.sin().sum(), [h, pool.ws1.weight])]
        with torch.no_grad(), torch.device("cpu"):
            results += call(pool, h[1], mask[1])
        results += torch.vmap(lambda *each: call(pool, *each))(h, mask)
        results.append(torch.func.grad(lambda h: call(pool, h, mask)[0].sin().sum())(h))
        results += torch.func.jvp(lambda h: call(pool, h, mask)[0], (h,), (h.cos(),))
        with pool.ws1.register_forward_hook(lambda _, __, y: 2 * y):
            results += call(pool, h, mask)
        return results

    assert_close(uses(ours), uses(by_hand))
    with torch.autocast("cpu", torch.bfloat16):
        assert pool(h).dtype == torch.bfloat16
    assert_close(torch.fx.symbolic_trace(nn.Sequential(pool))(h), pool(h))
    exported = torch.export.export(pool, (h, mask), {"return_attention": True}).module()
    with torch.no_grad():
        assert_close(exported(h, mask, return_attention=True), by_hand(pool, h, mask))
    if route.name == "plain":
        pool.backend = "cpp"
        with pytest.raises(RuntimeError, match="this torch has no"):
            pool(h)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    names = names_that_it_asks_for()
    cases = [[name] for name in names] if sys.argv[1] == "each" else [names]
    # What torch imports on first use, before the children would each do so.
    torch.export.export(nn.Linear(1, 1), (torch.ones(1),)).module()
    torch.func.jvp(torch.sin, (torch.ones(1),), (torch.ones(1),))
    sys.exit(" ".join(case[0] for case in cases if not in_a_child(use, case)) or None)
