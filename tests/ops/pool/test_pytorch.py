"""The compiler, exporters, autocast and function transforms around the op."""

import copy
import io

import pytest
import torch
import torch._inductor.config as inductor_config
from drawing import quick_and_slow
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from sase_fast import StructuredSelfAttention, attention_pool
from sase_fast._core.padding import CHECKED_BOUNDS
from sase_fast._ops.pool import kernel as kernel_calls
from sase_fast._ops.pool.chain import CHAINED
from sase_fast._ops.pool.ops import POOL, POOL_BACKWARD, POOL_BACKWARD_TO
from sase_fast._ops.pool.types import OutputFlags

ALL = {"return_attention": True, "return_penalty": True}


def loss_of(outputs):
    return sum((t.float().cos() * t).sum() for t in outputs)


def with_gradients(pool, h, *args, **options):
    outputs = pool(h, *args, **options)
    return *outputs, *torch.autograd.grad(loss_of(outputs), [h, *pool.parameters()])


def twin(pool):
    other = copy.deepcopy(pool)
    other.backend = "reference"
    return other


def batch(kernel, size=3, n=9):
    lengths = torch.arange(size, device=kernel.device) * n // (size - 1)
    mask = torch.arange(n, device=kernel.device) < lengths[:, None]
    return kernel.randn(size, n, 6, requires_grad=True), mask, lengths


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "sase_fast":
            self.calls[func] = args
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("bare", [True, False])
def test_opcheck(kernel, bare):
    h, _, lengths = batch(kernel)
    pool = kernel.module(6, 5, 4, bias=not bare, gated=not bare, hidden_dropout=0.5 - bare / 2)
    values = kernel.randn(3, 9, 2, requires_grad=True)
    options = {} if bare else {"lengths": lengths.cpu(), "values": values} | ALL
    with Recorder() as recorder:
        outputs = pool(h, **options)
        loss_of([outputs] if bare else outputs).backward()
    ops = [POOL, POOL_BACKWARD] if bare else [CHECKED_BOUNDS, POOL, POOL_BACKWARD_TO, POOL_BACKWARD]
    assert list(recorder.calls) == [op.overload for op in ops]

    for op, args in recorder.calls.items():
        grad = op is POOL.overload
        args = tree_map_only(
            torch.Tensor,
            lambda t, grad=grad: t.detach().requires_grad_(grad and t.requires_grad),
            args,
        )
        torch.library.opcheck(op, args)
        if grad and not bare:
            named = POOL.named(args) | {"tf32": False, "gelu": False, "recompute": False, "axes": 3}
            torch.library.opcheck(CHAINED.overload, CHAINED.ordered(named))


@pytest.mark.parametrize("padding", ["mask", "lengths", "cu_seqlens"])
@pytest.mark.slow
def test_inductor_compiles_once_for_all_sizes(kernel, padding):
    torch.compiler.reset()
    pool = kernel.module(6, 5, 4, bias=True, gated=True)
    engine = "aot_eager" if kernel.interpreted else "inductor"  # the op is opaque to Inductor
    compiled = torch.compile(pool, fullgraph=True, dynamic=True, backend=engine)
    pads = inductor_config.patch(force_shape_pad=True)  # on a GPU, or a timing would decide
    with pads, torch._dynamo.config.patch(error_on_recompile=True):
        for size, n in [(3, 9), (5, 40)]:
            h, mask, lengths = batch(kernel, size, n)
            given = {"mask": mask, "lengths": lengths}.get(padding)
            if given is None:
                h, given = (
                    h[mask].detach().requires_grad_(),
                    torch.cat([lengths[:1], lengths.cumsum(0)]),
                )
            options = ALL | {padding: given}
            assert_close(with_gradients(compiled, h, **options), with_gradients(pool, h, **options))


def test_compiled_code_still_checks_lengths_and_draws_dropout():
    torch.compiler.reset()
    pool = StructuredSelfAttention(6, 50, 4, hidden_dropout=0.5)
    compiled, h = torch.compile(pool, fullgraph=True, backend="aot_eager"), torch.randn(2, 9, 6)
    assert not torch.equal(*(compiled(h, lengths=torch.tensor([9, 3])) for _ in range(2)))
    with pytest.raises(ValueError, match="lengths holds 10"):
        compiled(h, lengths=torch.tensor([10, 3]))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("grad", [False, True])
def test_export_keeps_the_op_and_its_gradients(kernel, strict, grad):
    pool = kernel.module(6, 5, 4, bias=True)
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("n")}
    shapes = {"h": sizes, "mask": sizes} | dict.fromkeys(ALL)
    with torch.set_grad_enabled(grad):
        program = torch.export.export(
            pool, batch(kernel)[:2], ALL, dynamic_shapes=shapes, strict=strict
        )
    assert "sase_fast.pool" in str(program.graph)
    file = io.BytesIO()
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    h, mask, _ = batch(kernel, 4, 21)
    assert_close(with_gradients(loaded, h, mask, **ALL), with_gradients(twin(pool), h, mask, **ALL))


class Padded(torch.nn.Module):
    def __init__(self, padding):
        super().__init__()
        self.pool, self.padding = StructuredSelfAttention(6, 5, 4, bias=True, gated=True), padding

    def forward(self, h, given):
        return self.pool(h, **{self.padding: given}, **ALL, return_scores=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("padding", quick_and_slow("mask", "lengths", "cu_seqlens"))
def test_onnx_runtime(padding, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    def example(*lengths):
        lengths = torch.tensor(lengths)
        mask = torch.arange(lengths.max()) < lengths[:, None]
        h = torch.randn(*mask.shape, 6).masked_fill(~mask[:, :, None], torch.nan)
        if padding == "cu_seqlens":
            return h[mask], torch.cat([torch.tensor([0]), lengths.cumsum(0)])
        return h, mask if padding == "mask" else lengths

    model, args = Padded(padding).eval(), example(9, 2, 5)
    axes = [args[0].dim() - 1, args[1].dim()]
    shapes = [dict.fromkeys(range(count), torch.export.Dim.DYNAMIC) for count in axes]
    program = torch.onnx.export(model, args, dynamic_shapes=shapes, verbose=False)
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    program.save(tmp_path / "pool.onnx")
    h, given = example(3, 0, 17, 1, 8)
    session = onnxruntime.InferenceSession(tmp_path / "pool.onnx")
    got = session.run(None, {"h": h.numpy(), "given": given.numpy()})
    assert_close([torch.from_numpy(t) for t in got], list(model(h, given)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(backend, dtype):
    pool, (h, mask, _) = backend.module(6, 5, 4, bias=True), batch(backend)
    with torch.autocast(backend.device, dtype):
        outputs = pool(h, mask, **ALL)
    assert [t.dtype for t in outputs] == [dtype, dtype, torch.float32]
    got = *outputs, *torch.autograd.grad(loss_of(outputs), [h, *pool.parameters()])
    expected = with_gradients(pool.to(dtype), h.to(dtype), mask, **ALL)
    assert_close(got, expected, rtol=0, atol=0, check_dtype=False)


def test_inference_mode(kernel):
    pool, (h, mask, lengths) = kernel.module(6, 5, 4), batch(kernel)
    with torch.inference_mode():
        by_lengths, by_mask = pool(h.clone(), lengths=lengths), pool(h.clone(), mask)
    assert torch.equal(by_lengths, pool(h, lengths=lengths))
    assert torch.equal(by_mask, pool(h, mask))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(kernel, reentrant):
    pool, (h, mask, _) = kernel.module(6, 5, 4, hidden_dropout=0.5), batch(kernel)
    grads = []
    for run in (pool, lambda *args: checkpoint(pool, *args, use_reentrant=reentrant)):
        torch.manual_seed(1)
        h.grad = None
        run(h, mask).square().sum().backward()
        grads.append(h.grad)
    assert torch.equal(*grads)


@pytest.mark.parametrize("name", ["auto", "cpp", "triton"])
def test_the_meta_device(name):
    pool = StructuredSelfAttention(6, 5, 4, device="meta", backend=name, hidden_dropout=0.1)
    h = torch.empty(2, 9, 6, device="meta", requires_grad=True)
    shapes = [tuple(t.shape) for t in with_gradients(pool, h, lengths=[9, 2], **ALL)]
    assert shapes == [(2, 4, 6), (2, 4, 9), (2,), (2, 9, 6), (5, 6), (4, 5)]
    assert pool(h[0], cu_seqlens=[0, 2, 4, 9]).shape == (3, 4, 6)


def test_a_default_device_and_dtype_do_not_leak_in():
    pool, h = StructuredSelfAttention(6, 5, 4), torch.randn(2, 9, 6)
    expected = pool(h, lengths=[9, 2], **ALL)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            got = pool(h, lengths=[9, 2], **ALL)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(got, expected)


def test_per_sample_gradients(kernel):
    pool, (h, mask, _) = kernel.module(6, 5, 4, bias=True), batch(kernel)

    def loss(weights, h, mask):
        return loss_of(torch.func.functional_call(pool, weights, (h, mask), ALL))

    got = torch.vmap(torch.func.grad(loss), (None, 0, 0))(dict(pool.named_parameters()), h, mask)
    for i in range(len(h)):
        expected = with_gradients(pool, h[i], mask[i], **ALL)[4:]
        assert_close([g[i] for g in got.values()], list(expected))


def test_vmap_over_weights_and_lengths(kernel):
    h, _, lengths = batch(kernel)
    w1, w2 = kernel.randn(3, 5, 6, requires_grad=True), kernel.randn(4, 5)

    def run(w1, lengths):
        return kernel.pool(h, w1, w2, lengths=lengths)

    many = torch.stack([lengths, lengths.flip(0), lengths])
    got, expected = torch.vmap(run)(w1, many), torch.stack(list(map(run, w1, many)))
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(m.square().sum(), [h, w1]) for m in (got, expected)))


def test_jacobians(kernel):
    pool, h = kernel.module(3, 5, 2), kernel.randn(4, 3)
    expected = torch.func.jacrev(twin(pool))(h)
    assert_close(torch.func.jacrev(pool)(h), expected)
    with torch.no_grad():
        assert_close(torch.func.jacrev(pool)(h), expected)
    assert_close(torch.autograd.functional.jacobian(pool, h, vectorize=True), expected)


@pytest.mark.parametrize("packed", [False, True])
def test_second_derivatives_see_the_same_dropout(kernel, packed):
    pool = kernel.module(6, 5, 4, bias=True, gated=True, input_dropout=0.2, hidden_dropout=0.2)
    h, mask, _ = batch(kernel)
    results = []
    for layer in (pool, twin(pool)):
        torch.manual_seed(3)
        outputs = (
            layer(h[mask], cu_seqlens=[0, 0, 4, 13], **ALL) if packed else layer(h, mask, **ALL)
        )
        (slope,) = torch.autograd.grad(loss_of(outputs), h, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), [h, *layer.parameters()]))
    assert_close(*results, rtol=1e-4, atol=1e-5)


def test_the_reference_against_finite_differences():
    shapes = (2, 4, 3), (2, 3), (2, 2), (2,), (2,)
    args = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def run(*args):
        return attention_pool(*args, lengths=[3, 0], **ALL)

    assert torch.autograd.gradcheck(run, args)
    assert torch.autograd.gradgradcheck(run, args)


def test_forward_mode_goes_through_the_reference_or_raises():
    pool, h = StructuredSelfAttention(3, 5, 2), torch.randn(4, 3)
    hessians = [torch.func.hessian(lambda h, p=p: loss_of([p(h)]))(h) for p in (pool, twin(pool))]
    assert_close(*hessians)
    pool.backend = "cpp"
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(pool, (h,), (h,))


@pytest.mark.parametrize("kernel", ["cpp"], indirect=True)
def test_what_is_allocated_and_saved(kernel, monkeypatch):
    seen, allocate = [], kernel_calls.empty_outputs

    def recorded(x, options, shapes, flags, *rest):
        seen.append(flags)
        return allocate(x, options, shapes, flags, *rest)

    monkeypatch.setattr(kernel_calls, "empty_outputs", recorded)
    pool, h = kernel.module(6, 5, 4), kernel.randn(2, 9, 6)
    with torch.no_grad():
        pool(h)
    pool(h)
    pool.recompute = True
    pool(h)
    assert seen == [
        OutputFlags(),
        OutputFlags(statistics=True, scores=True, hidden=True),
        OutputFlags(statistics=True),
    ]


def test_a_tangent_through_backward(kernel):
    from torch.autograd import forward_ad

    pool, h = kernel.module(6, 5, 4), batch(kernel)[0]
    m, tangent = pool(h), kernel.randn(3, 4, 6)
    with forward_ad.dual_level():
        (dual,) = torch.autograd.grad(
            m, h, forward_ad.make_dual(m.detach(), tangent), retain_graph=True
        )
        got = forward_ad.unpack_dual(dual).tangent
    assert_close(got, torch.autograd.grad(m, h, tangent)[0])


def test_second_derivatives_under_saved_tensor_hooks(kernel):
    pool, h, results = kernel.module(6, 5, 4), batch(kernel)[0], []
    for layer in (pool, twin(pool)):
        with torch.autograd.graph.save_on_cpu():
            (slope,) = torch.autograd.grad(layer(h, values=h).square().sum(), h, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), h))
    assert_close(*results)


def test_the_result_of_vmap_may_be_changed_in_place(kernel):
    pool, h = kernel.module(6, 5, 4), batch(kernel)[0]
    assert_close(*(torch.autograd.grad(f(h).mul_(2).sum(), h) for f in (torch.vmap(pool), pool)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("attention", [False, True])
def test_a_profiler_may_start_between_a_checkpoints_passes(dtype, attention):
    pool = StructuredSelfAttention(32, 32, 4, dtype=dtype)
    h = torch.randn(2, 9, 32, dtype=dtype, requires_grad=True)

    def loss(h):
        out = pool(h, return_attention=attention)
        return (out[0] if attention else out).sum()

    checkpointed = checkpoint(loss, h, use_reentrant=False)
    with torch.profiler.profile():
        got = torch.autograd.grad(checkpointed, h)
    assert_close(got, torch.autograd.grad(loss(h), h), rtol=0.02, atol=0.02)
