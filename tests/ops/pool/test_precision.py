"""`precision` reaches the kernel by every way in, forward and backward."""

import copy
import io
import pickle

import pytest
import torch

from sase_fast import StreamingPool, StructuredSelfAttention, attention_pool
from sase_fast._ops.pool import kernel as op_kernel


@pytest.fixture
def allowed(monkeypatch):
    """For each call of a kernel, whether it may round."""
    seen = []

    def recording(call):
        def recorded(prepared, *args, **options):
            seen.append(prepared.options.tf32)
            return call(prepared, *args, **options)

        return recorded

    monkeypatch.setattr(op_kernel, "forward", recording(op_kernel.forward))
    monkeypatch.setattr(op_kernel, "backward", recording(op_kernel.backward))
    torch.compiler.reset()
    return seen


def streamed(pool):
    def call(h):
        stream = StreamingPool(pool)
        stream.update(h)
        return stream.result()

    return call


def exported(pool):
    file = io.BytesIO()
    torch.export.save(torch.export.export(pool, (torch.randn(2, 9, 6),)), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def by_hand(pool):
    return lambda h: pool.ws2(pool.ws1(h).tanh()).softmax(1).mT @ h


WAYS = {
    "module": lambda pool: pool,
    "function": lambda pool: (
        lambda h: attention_pool(h, pool.ws1.weight, pool.ws2.weight, precision=pool.precision)
    ),
    "from_linears": lambda pool: pool.from_linears(pool.ws1, pool.ws2, precision=pool.precision),
    "pickle": lambda pool: pickle.loads(pickle.dumps(copy.deepcopy(pool))),
    "stream": streamed,
    "fx": torch.fx.symbolic_trace,
    "vmap": torch.vmap,
    "export": exported,
    "compile": lambda pool: torch.compile(pool, backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_in(way, allowed):
    pool, h = StructuredSelfAttention(6, 5, 3), torch.randn(2, 9, 6)
    for precision in ("tf32", "auto"):
        pool.precision = precision
        call = WAYS[way](pool)
        allowed.clear()
        call(h).sum().backward()
        assert len(allowed) >= 2
        assert set(allowed) == {precision == "tf32"}


@pytest.mark.slow
def test_the_compile_backend_takes_it_as_an_option(allowed):
    model, h = by_hand(StructuredSelfAttention(6, 5, 3)), torch.randn(2, 9, 6)
    options = {"precision": "tf32", "size_asserts": False}
    torch.compile(model, backend="sase_fast", options=options)(h).sum().backward()
    torch.compile(model, backend="sase_fast")(h).sum().backward()
    assert allowed == [True, True, False, False]
    assert "precision" in options
    with pytest.raises(Exception, match="precision is 'int16', expected one of"):
        torch.compile(model, backend="sase_fast", options={"precision": "int16"})(h)


def test_backward_through_vmap_has_the_attention_of_forward():
    """Forward makes one long call, which may be rounded, and backward many short ones."""
    pool = StructuredSelfAttention(256, 200, 1, precision="tf32", recompute=True)
    pool.ws2.weight.data *= 3000
    h, values = torch.randn(40, 50, 256), torch.ones(40, 50, 1, requires_grad=True)
    torch.vmap(lambda h, values: pool(h, values=values))(h, values).sum().backward()
    torch.testing.assert_close(values.grad.sum(1), torch.ones(40, 1))


@pytest.mark.parametrize("precision", ["TF32", "float32", None, True, ["tf32"]], ids=repr)
def test_an_unknown_one_is_refused(precision):
    message = r"precision is .*, expected one of \('auto', 'tf32'\)"
    pool, h = StructuredSelfAttention(6, 5, 3), torch.randn(9, 6)
    with pytest.raises(ValueError, match=message):
        StructuredSelfAttention(6, precision=precision)
    with pytest.raises(ValueError, match=message):
        attention_pool(h, pool.ws1.weight, pool.ws2.weight, precision=precision)
    pool.precision = precision
    with pytest.raises(ValueError, match=message):
        pool(h)


@pytest.mark.parametrize("options", [{"backend": "reference"}, {"dtype": torch.float64}], ids=str)
def test_pytorch_is_left_to_its_own_settings(options):
    pool = StructuredSelfAttention(256, 200, 2, **options)
    h = torch.randn(2000, 256, dtype=pool.ws1.weight.dtype)
    exact, pool.precision = pool(h), "tf32"
    assert torch.equal(pool(h), exact)


def test_it_is_shown_only_when_set():
    assert "precision='tf32'" in repr(StructuredSelfAttention(4, precision="tf32"))
    assert "precision" not in repr(StructuredSelfAttention(4))
