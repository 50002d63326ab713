"""Under autocast, the C++ kernel's own casts give the bits of torch's."""

from dataclasses import replace

import pytest
import torch
from drawing import for_draws
from oracle import LAYOUTS, activation_of, draw, drawn_case
from torch.testing import assert_close

from sase_fast import StreamingPool, StructuredSelfAttention, attention_pool
from sase_fast._ops.pool import kernel as kernel_calls
from sase_fast._ops.pool.launchers import cpp

NARROW = [torch.bfloat16, torch.float16]
ALL = {"return_attention": True, "return_penalty": True, "return_scores": True}
NAMES = {"wg": "gate_weight", "bg": "gate_bias"}


@pytest.fixture
def read(monkeypatch):
    """The inputs of each forward call of a kernel."""
    seen, forward = [], kernel_calls.forward

    def recorded(prepared, x, *args, **options):
        seen.append(x)
        return forward(prepared, x, *args, **options)

    monkeypatch.setattr(kernel_calls, "forward", recorded)
    return seen


def same_bits(pool, dtype, tensors, cast=torch.Tensor.to, **options):
    narrowed = {name: cast(t, dtype) for name, t in tensors.items()}
    torch.manual_seed(0)
    expected = pool(**narrowed, **options)
    for _ in range(2):  # planned, and then from the cache
        torch.manual_seed(0)
        with torch.autocast(tensors["h"].device.type, dtype):
            assert_close(pool(**tensors, **options), expected, rtol=0, atol=0, equal_nan=True)


def drawn_call(pick):
    case = replace(drawn_case(pick), dtype=torch.float32, padding=pick(["none", "mask"]))
    case = replace(case, layout=pick([name for name in LAYOUTS if name != "sliced"]))
    narrow = pick([(), (), ("h", "values"), ("w1", "b2"), ("w2", "b1", "wg"), ("values",)])
    return case, pick(NARROW), narrow, pick([1, 2, 3])


def check_call(backend, case, dtype, narrow, threads):
    torch.set_num_threads(threads)
    if backend.route == "split":  # torch's own projection rounds otherwise in other layouts
        case = replace(case, layout="contiguous")
    x, mask, _ = draw(case)
    tensors = {}
    for name, t in x.items():
        t = t.to(backend.device, dtype if name in narrow else torch.float32)
        if name in ("h", "values"):
            t = LAYOUTS[case.layout](t.masked_fill(~mask.to(t.device)[..., None], torch.nan))
        tensors[NAMES.get(name, name)] = t
    options = {"activation": activation_of(case), "dropout_p": case.hidden_dropout}
    options |= {"mask": mask.to(backend.device)} if case.padding == "mask" else {}
    same_bits(backend.pool, dtype, tensors, **options, **({} if case.outputs == "M" else ALL))


@pytest.mark.parametrize("products", ["this CPU's", "bfloat16"])
def test_drawn_calls(backend, request, products):
    if products == "bfloat16":
        request.getfixturevalue("always_bfloat16")
    count = 60 if backend.name == "cpp" and backend.route == "fused" else 3
    for_draws(count, drawn_call, lambda drawn: check_call(backend, *drawn))


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("layout", ["contiguous", "channels-first"])
def test_ties_and_the_ends_of_the_range(backend, dtype, layout):
    """Each sequence has one token, so M is its cast."""
    step, largest = torch.finfo(dtype).eps, torch.finfo(dtype).max
    values = [1 + step / 2, 1 + 3 * step / 2, -1 - step / 2, 1 + step / 2 + 2**-23, 1e-7, 3e-5]
    values += [largest, largest * (1 + step / 8), 3.4e38, torch.inf, -torch.inf, torch.nan]
    tokens = backend.tensor(values)[:, None, None].repeat(1, 2, 35)
    h, w1, w2 = backend.randn(len(values), 2, 4), backend.randn(3, 4), backend.randn(1, 3)
    tensors = {"h": h, "w1": w1, "w2": w2, "values": LAYOUTS[layout](tokens)}
    same_bits(backend.pool, dtype, tensors, lengths=[1] * len(values))


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("sizes", [(1, 32, 600, 350, 30), (3, 700, 257, 64, 1)])
def test_large_modules_with_input_dropout_or_strided_weights(dtype, sizes):
    batch, n, d, da, r = sizes
    pool, h = StructuredSelfAttention(d, da, r, input_dropout=0.25), torch.randn(batch, n, d)
    weights = {name: LAYOUTS["sliced"](t.detach()) for name, t in pool.named_parameters()}

    def call(h, **weights):
        return torch.func.functional_call(pool, weights, h)

    for training in (True, False):
        pool.train(training)
        same_bits(call, dtype, {"h": h, **weights})


@pytest.mark.skipif(cpp.obstacle(torch.device("cpu")) is not None, reason="no extension")
class TestWhoCasts:
    @pytest.mark.parametrize("dtype", NARROW)
    def test_strided_features_stay_strided(self, always_bfloat16, dtype):
        """Torch's cast makes them contiguous, and the order of a sum depends on that."""

        def strided(t, dtype):
            return LAYOUTS["sliced"](t.to(dtype))

        shapes = {"h": (3, 100, 37), "values": (3, 100, 21), "w1": (19, 37), "w2": (9, 19)}
        tensors = {name: strided(torch.randn(s), torch.float32) for name, s in shapes.items()}
        same_bits(attention_pool, dtype, tensors, cast=strided, **ALL)

    def test_inference_copies_nothing(self, read):
        pool, h = StructuredSelfAttention(6, 5, 3), torch.randn(2, 7, 6)
        with torch.autocast("cpu"), torch.no_grad():
            pool(h), pool(h[:, :5]), StreamingPool(pool).update(h)
        assert [x.h.data_ptr() for x in read] == [h.data_ptr()] * 3
        assert all(x.w1 is pool.ws1.weight for x in read)

    def test_nor_does_a_frozen_module(self, read):
        pool, h = StructuredSelfAttention(6, 5, 3).requires_grad_(False), torch.randn(2, 7, 6)
        with torch.autocast("cpu"):
            pool(h), pool(h.requires_grad_())
        assert [x.h.dtype for x in read] == [torch.float32, torch.bfloat16]

    def test_torch_casts_from_the_other_16_bit_dtype(self, read):
        tensors = {"h": torch.randn(7, 6).half(), "w1": torch.randn(5, 6), "w2": torch.randn(3, 5)}
        same_bits(attention_pool, torch.bfloat16, tensors)
        assert {x.h.dtype for x in read} == {torch.bfloat16}

    def test_torch_casts_for_amx(self, amx, read):
        amx.add(torch.bfloat16)
        tensors = {"h": torch.randn(7, 256), "w1": torch.randn(128, 256), "w2": torch.randn(3, 128)}
        same_bits(attention_pool, torch.bfloat16, tensors)
        assert [x.w1 for x in read] == [None] * 3  # the split route
