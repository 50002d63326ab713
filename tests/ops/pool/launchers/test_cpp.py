"""Threads, processes and arithmetic that are particular to the C++ kernel."""

import ctypes
import mmap
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import oracle
import pytest
import torch
import ways
from oracle import Case

from sase_fast import StructuredSelfAttention
from sase_fast._ops.pool.launchers import cpp
from sase_fast._profiler.memory import extra_bytes

pytestmark = pytest.mark.parametrize("backend", ways.CPP, indirect=True)


@pytest.fixture
def by_outputs(monkeypatch):
    """For each pass, the set of its calls' answers to whether they were partitioned by outputs."""
    seen = {"forward": set(), "backward": set()}
    for name, answers in seen.items():
        run = getattr(cpp.extension, f"pool_{name}")
        monkeypatch.setattr(
            cpp.extension, f"pool_{name}", lambda *args, run=run, to=answers: to.add(run(*args))
        )
    return seen


BOTH_BY_OUTPUTS = {"forward": {True}, "backward": {True}}


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize(
    "case",
    [
        Case(batch=1, n=20_000, d=12, da=9, padding="mask", bias=True, peak=20),
        Case(batch=9, n=300, d=50, da=40, padding="packed", gated=True),
        # w1 is packed as it is used if a thread has one tile, and ahead if it has more.
        Case(batch=8, n=18, d=810, da=20, gated=True, layout="channels-first", input_dropout=0.5),
        Case(batch=7, n=99, d=810, da=20, gated=True),
        Case(batch=3, n=700, d=400, da=250),
    ],
    ids=["one-long", "ragged", "wide-and-short", "wide", "more-tasks-than-threads"],
)
def test_thread_counts(backend, threads, case):
    torch.set_num_threads(threads)
    oracle.check(case, backend)


# With few hops dA reads the values in place, and from 128 units on dZ is transposed.
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "case",
    [
        Case(batch=3, n=70, d=131, da=67, r=2, gated=True, padding="mask", outputs="MAP"),
        Case(batch=5, n=41, d=65, da=129, r=7, dv=451, padding="packed", recompute=True),
        Case(batch=2, n=125, d=801, da=700, r=1, padding="lengths", outputs="M"),
    ],
    ids=["gaps", "values", "large-w1"],
)
def test_few_hops_and_many_units(backend, threads, case):
    torch.set_num_threads(threads)
    oracle.check(case, backend)


# With few hops and units, a tile's tokens are not copied if their rows follow each other.
@pytest.mark.parametrize("padding", ["none", "lengths", "packed"])
@pytest.mark.parametrize("layout", ["contiguous", "time-major", "offset"])
@pytest.mark.parametrize(
    "options",
    [{}, {"d": 48, "recompute": True}, {"dv": 67, "r": 1}, {"input_dropout": 0.5}, {"d": 1}],
    ids=str,
)
def test_tokens_that_are_read_in_place(backend, padding, layout, options):
    oracle.check(replace(Case(n=230, d=37, padding=padding, layout=layout), **options), backend)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_batch_of_overlapping_windows_is_read_and_not_written(backend, dropout):
    pool = backend.module(19, 7, 3, input_dropout=dropout)
    tokens = torch.randn(300, 19)
    before, results = tokens.clone(), []
    for h in (windows := tokens.unfold(0, 130, 40).mT, windows.contiguous()):
        torch.manual_seed(0)
        m = pool(h.requires_grad_())
        results.append((m, *torch.autograd.grad(m.square().sum(), [h, *pool.parameters()])))
    torch.testing.assert_close(*results)
    assert torch.equal(tokens, before)


def test_threads_share_out_thousands_of_hops(backend):
    torch.set_num_threads(6)
    oracle.check(Case(batch=1, n=70, d=4, da=8, r=3500, dv=1000, outputs="MS", bias=True), backend)


def test_a_short_backward_keeps_no_copy_of_w1_for_each_thread(backend):
    torch.set_num_threads(16)
    pool = backend.module(96, 4096, 2)

    def memory_at(n):
        h = torch.randn(1, n, 96, requires_grad=True)
        m = pool(h).sum()
        return extra_bytes(lambda: torch.autograd.grad(m, h, retain_graph=True), h.device)

    if memory_at(1537) is None:  # this also starts the threads
        pytest.skip("this system does not report peak memory")
    assert memory_at(1536) < memory_at(1537) + 8 * pool.ws1.weight.nbytes  # 96 tokens each


@pytest.mark.parametrize("threads", [2, 7])
@pytest.mark.parametrize(
    "case",
    [
        Case(batch=1, n=20, d=300, da=200, r=1, bias=True, outputs="MA"),
        Case(batch=3, n=21, d=170, da=150, r=4, gated=True, padding="mask", input_dropout=0.5),
        Case(batch=2, n=30, d=200, da=170, r=9, dv=100, hidden_dropout=0.25, recompute=True),
        Case(
            batch=2, n=40, d=250, da=140, gated=True, layout="channels-first", dtype=torch.float16
        ),
        Case(batch=2, n=390, d=120, da=60, r=3100, padding="packed", bias=True, outputs="MAS"),
        Case(batch=2, n=150, d=40, da=30, r=700, padding="lengths", outputs="MP", recompute=True),
    ],
    ids=["sentence", "gated", "values", "channels-first", "very-many-hops", "hops-and-penalty"],
)
def test_short_calls_and_many_hops(backend, threads, case, by_outputs):
    torch.set_num_threads(threads)
    first, second = oracle.check(case, backend), oracle.run(case, backend)
    assert all(torch.equal(first[name], second[name]) for name in first)
    if threads == 7 and backend.route != "split":  # which leaves the kernel few weights
        assert by_outputs == BOTH_BY_OUTPUTS


@pytest.mark.parametrize(("batch", "n"), [(1, 90), (2, 45), (1, 130), (2, 65)])
def test_few_tokens_and_many_hops_are_cut_by_hops_to_spare_a_merge(backend, batch, n, by_outputs):
    torch.set_num_threads(2)
    oracle.check(Case(batch=batch, n=n, d=70, da=20, r=600, outputs="MA"), backend)
    assert by_outputs["forward"] == {batch == 1}


@pytest.mark.parametrize("n", [100, 130, 200, 300, 450])
def test_m_has_the_same_bits_in_training_and_beside_a(backend, n):
    """At these lengths the two partitions are about level."""
    torch.set_num_threads(2)
    pool, h = backend.module(64, 64, 1000), torch.randn(1, n, 64)
    with torch.no_grad():
        m = pool(h)
        assert torch.equal(pool(h, return_attention=True)[0], m)
    assert torch.equal(pool(h), m)


# M is large, so tasks and tiles end with sequences, and start within a group of saved tokens.
@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "case",
    [
        Case(batch=23, n=29, d=90, da=16, r=8, gated=True, hidden_dropout=0.25),
        Case(batch=9, n=99, d=70, da=11, r=45, outputs="MP", padding="mask", bias=True),
        Case(batch=40, n=7, d=8, da=9, r=50, dv=300, padding="packed", layout="channels-first"),
    ],
    ids=["three-to-a-tile", "longer-than-a-tile", "shorter-than-a-group"],
)
@pytest.mark.usefixtures("always_bfloat16")
def test_sequences_that_are_kept_whole(backend, threads, dtype, case):
    torch.set_num_threads(threads)
    oracle.check(replace(case, dtype=dtype), backend)


# G is made in blocks of 48 hops. Its upper triangle is a copy, unless a chunk is short.
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "case",
    [
        Case(batch=2, n=333, d=8, da=9, r=107, peak=30),
        Case(batch=11, n=47, d=8, da=9, r=96, padding="lengths"),
        Case(batch=1, n=50, d=90, da=16, r=401, padding="mask"),
        Case(batch=1, n=122, d=8, da=9, r=749),
    ],
    ids=["several-chunks", "short-and-long", "one-tile-by-hops", "two-tiles-by-hops"],
)
@pytest.mark.usefixtures("always_bfloat16")
def test_the_penalty_of_many_hops(backend, threads, dtype, case, by_outputs):
    torch.set_num_threads(threads)
    oracle.check(replace(case, dtype=dtype, outputs="MP"), backend)
    assert by_outputs["forward"] == {threads > 1 and case.batch == 1}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "case",
    [
        Case(batch=29, n=13, r=41, outputs="MP"),
        Case(batch=7, n=33, r=70, padding="mask", peak=60),
        Case(batch=11, n=48, r=96, dv=19, padding="lengths", outputs="MS"),
        Case(batch=3, n=12, r=75, padding="packed", outputs="MA"),
        replace(oracle.EVERYTHING, batch=20, n=7, r=17, outputs="M"),
    ],
    ids=["penalty", "every-output", "scores", "packed", "dropout"],
)
@pytest.mark.usefixtures("always_bfloat16")
def test_delta_within_tiles(backend, threads, dtype, case):
    torch.set_num_threads(threads)
    oracle.check(replace(case, dtype=dtype), backend)


# Hidden layers of whole vectors, with enough tokens for three threads to repay transposing w1.
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "case",
    [
        Case(batch=5, n=173, d=131, da=31, bias=True),
        Case(batch=5, n=400, d=512, da=15, r=70, gated=True, padding="lengths", gelu=True),
        Case(batch=4, n=300, d=70, da=16, dv=9, padding="packed", hidden_dropout=0.25),
        Case(batch=3, n=200, d=700, da=13, layout="time-major", recompute=True),
        Case(batch=3, n=200, d=64, da=16, layout="offset", relu=True),
        Case(batch=3, n=400, d=64, da=16, padding="mask"),
    ],
    ids=["dense", "gated", "packed", "time-major", "offset", "scattered"],
)
def test_narrow_hidden_layers(backend, threads, case):
    torch.set_num_threads(threads)
    oracle.check(case, backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("n", "d", "da", "r"),
    [(80, 512, 338, 30), (80, 64, 40, 968), (578, 512, 32, 60)],
    ids=["cut-by-units", "cut-by-hops", "w1-transposed"],
)
@pytest.mark.usefixtures("always_bfloat16")
def test_recomputed_scores_have_the_bits_of_forwards(backend, dtype, n, d, da, r):
    """With scores this large, one last bit would change the attention by a tenth or more."""
    pool = backend.module(d, da, r, recompute=True).to(dtype)
    pool.ws2.weight.data *= 1e7
    values = torch.ones(1, n, 1, dtype=dtype, requires_grad=True)
    torch.set_num_threads(1)
    m = pool(torch.randn(1, n, d, dtype=dtype), values=values)
    torch.set_num_threads(3)
    m.sum().backward()  # each hop's attention sums to 1
    assert values.grad.sum(dtype=torch.float32).item() == pytest.approx(r, rel=1e-6)


# The last has more tiles than its tokens would fill, and than go through the stages together.
@pytest.mark.parametrize(
    ("batch", "threads", "uneven"), [(4, 2, False), (3, 2, True), (34, 16, True)]
)
def test_whole_sequences_that_threads_cannot_share(backend, batch, threads, uneven, by_outputs):
    torch.set_num_threads(threads)
    oracle.check(Case(batch=batch, n=33, d=400, da=100, r=70, outputs="M"), backend)
    assert by_outputs["backward"] == {uneven}


@pytest.mark.parametrize(("n", "seed"), [(3, 10), (8, 25)])
def test_the_penalty_of_a_thousand_hops_that_attend_alike(backend, n, seed):
    """Its gradient is a small difference of two sums of a thousand nearly equal terms."""
    case = Case(batch=5, n=n, r=1009, peak=0.1, padding="lengths", outputs="MP", seed=seed)
    oracle.check(case, backend)


def test_more_tiles_than_go_through_the_stages_together(backend, by_outputs):
    torch.set_num_threads(16)
    oracle.check(Case(batch=2, n=650, d=8, da=8, dv=1800, r=300, bias=True), backend)
    assert by_outputs == BOTH_BY_OUTPUTS


@pytest.mark.parametrize("threads", [1, 66], ids=["by-tokens", "by-outputs"])
def test_many_hops_over_more_than_one_chunk(backend, threads, by_outputs):
    torch.set_num_threads(threads)
    oracle.check(
        Case(batch=1, n=8300, d=8, da=8, dv=2200, r=250, outputs="M", frozen=("values",)), backend
    )
    assert by_outputs == {"forward": {threads > 1}, "backward": {threads > 1}}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("padding", ["none", "mask", "lengths", "packed"])
@pytest.mark.parametrize(
    "options", [{}, {"dv": 21}, {"input_dropout": 0.5}, {"recompute": True}], ids=str
)
def test_channels_first_input(backend, dtype, padding, options):
    oracle.check(
        Case(n=70, layout="channels-first", padding=padding, dtype=dtype, **options), backend
    )


def test_the_thread_count_may_change_before_backward(backend):
    pool, h = backend.module(64, 48, 5), torch.randn(3, 200, 64, requires_grad=True)
    grads = []
    for threads in (3, 1):
        torch.set_num_threads(3)
        m = pool(h, lengths=[200, 7, 131])
        torch.set_num_threads(threads)
        grads += torch.autograd.grad(m.square().sum(), h)
    torch.testing.assert_close(*grads)


@pytest.mark.posix
@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("repeated", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("d", "r"), [(11, 3), (67, 1), (32, 3)])
def test_h_may_border_on_unreadable_memory(backend, d, r, dtype, repeated, channels_first):
    """A masked load reaches beyond its elements, where AddressSanitizer does not look."""
    page, n = mmap.PAGESIZE, 5
    pages = torch.frombuffer(mmap.mmap(-1, 3 * page), dtype=dtype).view(3, -1)
    for guard in pages[::2]:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.data_ptr()), page, 0) == 0
    pool, size = backend.module(d, 7, r).to(dtype), n * d * (1 if repeated else 3)

    def step(h):
        m = pool(h.requires_grad_())
        return m, *torch.autograd.grad(m.square().sum(), [h, *pool.parameters()])

    for memory in pages[1, :size], pages[1, -size:]:
        layouts = [
            (t.view(-1, d, n).mT if channels_first else t.view(-1, n, d)).expand(3, n, d)
            for t in (memory.normal_(), memory.clone())
        ]
        torch.testing.assert_close(*map(step, layouts))


def test_python_threads(backend):
    pool = backend.module(64, 48, 5)
    inputs = [torch.randn(2, 100 + 30 * i, 64, requires_grad=True) for i in range(8)]

    def step(h):
        torch.set_num_threads(2)
        return torch.autograd.grad(pool(h).square().sum(), h)[0]

    expected = [step(h) for h in inputs]
    with ThreadPoolExecutor(4) as threads:
        assert all(map(torch.equal, threads.map(step, inputs * 3), expected * 3))


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize("worker_threads", [1, 2])
@pytest.mark.posix
def test_forked_dataloader_workers(backend, worker_threads):
    if backend.route == "split":  # torch's own products hang on several threads after a fork
        worker_threads = 1
    torch.set_num_threads(2)
    pool = StructuredSelfAttention(64, 48, 5, backend="cpp").requires_grad_(False)
    bags = list(torch.randn(4, 400, 64))
    expected = [pool(bag) for bag in bags]  # the parent's thread pool now exists
    loader = torch.utils.data.DataLoader(
        bags,
        batch_size=None,
        collate_fn=pool,
        num_workers=2,
        worker_init_fn=lambda _: torch.set_num_threads(worker_threads),
        multiprocessing_context=multiprocessing.get_context("fork"),
        timeout=60,
    )
    torch.testing.assert_close(list(loader), expected)


@pytest.mark.smoke
def test_tanh_and_sigmoid_to_a_few_ulp(backend):
    x = torch.cat([torch.logspace(-20, 2, 4000), torch.tensor([0, torch.inf])])
    h, one = torch.cat([x, -x])[:, None], torch.ones(1, 1)
    s = backend.pool(h, one, one, return_scores=True)[1]
    torch.testing.assert_close(s.double(), h.double().tanh().t(), rtol=4e-7, atol=0)
    h = torch.linspace(-8, 30, 4000)[:, None]
    s = backend.pool(h, 0 * one, one, 20 * one[0], gate_weight=one, return_scores=True)[1]
    torch.testing.assert_close(s.double(), h.double().sigmoid().t(), rtol=8e-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.smoke
def test_16_bit_values_widen_and_round_as_in_torch(backend, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    every = every.masked_fill(every.float().abs() < 1e-37, 0)  # float32 denormals are flushed
    values = every.repeat(3, 1).requires_grad_()
    h, one = torch.ones(3, 1, dtype=dtype), torch.ones(1, 1, dtype=dtype)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(
        backend.pool(h[:1], one, one, values=values[:1])[0], every, **exactly
    )
    backend.pool(h, one, one, values=values).backward(every[None])
    torch.testing.assert_close(values.grad[0], (every.float() * (1 / 3)).to(dtype), **exactly)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_gradients_are_those_of_float32_rounded_once(backend, dtype):
    """Far tighter than the rule, which allows for all that plain PyTorch rounds on the way."""
    eye = torch.eye(8)  # so that the split route's projection is exact too
    given = [t.to(dtype) for t in (torch.randn(3, 50, 8), eye, torch.randn(4, 8))]
    dm, grads = torch.randn(3, 4, 8).to(dtype), []
    for kind in (dtype, torch.float32):
        h, w1, w2 = (t.to(kind).requires_grad_() for t in given)
        values = h.detach().requires_grad_()
        m = backend.pool(h, w1, w2, values=values, lengths=[50, 9, 0])
        grads.append([g.to(dtype) for g in torch.autograd.grad(m, [h, w2, values], dm.to(kind))])
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_the_float_mode_is_restored(backend):
    backend.module(64, 48, 5)(torch.randn(2, 300, 64))
    assert (torch.full((100_000,), 1e-30) * 1e-10 > 0).all()
