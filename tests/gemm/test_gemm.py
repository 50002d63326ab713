"""The GEMM over sizes, strides and arithmetics, on every instruction set."""

import itertools

import pytest
import torch

_C = pytest.importorskip("sase_fast._C")
from direct import amid_nan, gemm  # noqa: E402

# Around the register tiles of 6 by 8, 6 by 16, 8 by 12 and 8 by 48, and the blocks of the depth.
ROWS = [*range(1, 10), 17]
COLUMNS = [1, 3, 4, 8, 9, 15, 16, 17, 32, 33, 47, 48, 49, 100]
DEPTHS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 319, 321, 511, 513, 1024, 1025, 2100]
LAYOUTS = {
    "by rows": amid_nan,
    "by columns": lambda a: amid_nan(a.T).T,
    "contiguous": lambda a: a,
    "every other": lambda a: amid_nan(a, step=2),
    "broadcast": lambda a: a[:1].expand_as(a),
}


@pytest.fixture(params=_C.ARITHMETICS)
def arithmetic(request, isa):
    anywhere = "float32", "int16", "bfloat16, modelled"
    if request.param not in (*anywhere, _C.tf32_arithmetic(), _C.bfloat16_arithmetic()):
        pytest.skip("this CPU or instruction set lacks it")
    return request.param


@pytest.fixture(params=[name for name in _C.ARITHMETICS if "int16" not in name])
def converting(request, isa):
    """The arithmetics that take operands of any dtype."""
    if request.param not in ("float32", "bfloat16, modelled", _C.bfloat16_arithmetic()):
        pytest.skip("this CPU or instruction set lacks it")
    return request.param


def assert_product(arithmetic, got, a, b, added=0.0):
    """A bound for each element, which one in the wrong place misses hundreds of times over."""
    if "bfloat16" in arithmetic:  # which rounds its operands to nearest even, and nothing else
        a, b = a.bfloat16(), b.bfloat16()
    a, b = a.double(), b.double()
    size = a.norm(dim=1, keepdim=True) * b.norm(dim=0)
    bound = 1e-6 * (size + abs(added))
    if "int16" in arithmetic:
        bound += 4e-3 * size.max() / a.shape[1] ** 0.5
    assert ((got - a @ b - added).abs() <= bound).all(), (a.shape, b.shape)


def assert_nothing_else_written(c):
    assert c._base.isnan().sum() == c._base.numel() - c.numel()


def check(arithmetic, m, n, k, layout="by rows", dtypes=(torch.float32,) * 2, **options):
    a, b = torch.randn(m, k, dtype=dtypes[0]), torch.randn(k, n, dtype=dtypes[1])
    a, b = LAYOUTS[layout](a), LAYOUTS["by columns" if "b_by_columns" in options else "by rows"](b)
    c = gemm(arithmetic, amid_nan(torch.full((m, n), torch.nan)), a, b, **options)
    assert_product(arithmetic, c, a, b)
    assert_nothing_else_written(c)


@pytest.mark.parametrize("pack_b", [False, True])
def test_every_shape_of_the_register_tile(isa, arithmetic, pack_b):
    for m, n, k in itertools.product(ROWS, COLUMNS, [1, 6, 37]):
        check(arithmetic, m, n, k, pack_b=pack_b)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_depth_with_any_strides_of_a(isa, arithmetic, layout):
    if arithmetic != "float32" and layout == "every other":
        with pytest.raises(RuntimeError, match="row_stride == 1"):
            check(arithmetic, 5, 5, 5, layout)
        return
    for k, (m, n), pack_b in itertools.product(DEPTHS, [(1, 50), (2, 5), (19, 49)], [False, True]):
        check(arithmetic, m, n, k, layout, pack_b=pack_b)


@pytest.mark.parametrize("k", [37, 1100])
def test_summed_in_order_a_row_has_the_same_bits_among_any_rows(isa, converting, k):
    def product(rows):
        c = amid_nan(torch.empty(rows, 50))
        return gemm(converting, c, a[:rows], b, pack_b=True, summed_in_order=True)

    a, b = torch.randn(24, k), torch.randn(k, 50)
    whole = product(24)
    assert_product(converting, whole, a, b)
    for rows in range(1, 24):
        assert torch.equal(product(rows), whole[:rows]), rows


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_few_rows_with_b_in_place(isa, dtype):
    for m, n, k in itertools.product([1, 2, 3, 4, 7], [1, 5, 16, 37], [1, 4, 7, 8, 17, 54]):
        check("float32", m, n, k, dtypes=(torch.float32, dtype), few_rows=True)
        check("float32", m, n, k, dtypes=(torch.float32, dtype), few_rows=True, b_by_columns=True)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_few_rows_add_to_beta_times_c(isa, dtype, scaled):
    for m, n, k in itertools.product([1, 2, 3, 4, 7], [1, 5, 16, 37], [1, 4, 7, 8, 17, 23, 50]):
        a, b = amid_nan(torch.randn(m, k)), amid_nan(torch.randn(k, n, dtype=dtype))
        before, beta = torch.randn(m, n), torch.randn(m) if scaled else torch.ones(m)
        c = gemm("float32", amid_nan(before), a, b, few_rows=True, beta=beta)
        assert_product("float32", c, a, b, beta[:, None] * before)
        assert_nothing_else_written(c)


@pytest.mark.parametrize(("n", "k"), [(1000, 100), (200, 1100), (9000, 5)])
def test_several_blocks_of_columns(isa, arithmetic, n, k):
    check(arithmetic, 25, n, k, pack_b=True)


@pytest.mark.parametrize("layout", ["contiguous", "by rows", "by columns"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_in_16_bits(isa, converting, dtype, layout):
    for k, (m, n) in itertools.product(DEPTHS, [(1, 5), (19, 49)]):
        check(converting, m, n, k, layout, (dtype, torch.float32))


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        (None, torch.bfloat16),
        *itertools.product(
            ["pack_b", "b_by_columns"], [torch.float32, torch.bfloat16, torch.float16]
        ),
    ],
    ids=str,
)
def test_b_in_any_dtype_by_rows_or_columns(isa, converting, form, dtype):
    dtypes, options = (torch.float32, dtype), {form: True} if form else {}
    for k, (m, n) in itertools.product(DEPTHS, [(1, 5), (3, 200), (19, 49)]):
        check(converting, m, n, k, dtypes=dtypes, **options)


@pytest.mark.parametrize("layout", ["by rows", "by columns"])
@pytest.mark.parametrize(("m", "n", "k"), [(130, 200, 2100), (1300, 20, 3), (450, 700, 150)])
def test_several_blocks_of_converted_operands(isa, converting, layout, m, n, k):
    check(converting, m, n, k, layout, (torch.float16, torch.bfloat16))


def test_rounding_to_bfloat16_keeps_ties_and_special_values(isa, converting):
    values = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 3.39e38, 3.4e38, -torch.inf, torch.nan, 2e-38])
    values = torch.cat([values, torch.tensor([0x7F800001], dtype=torch.int32).view(torch.float32)])
    expected = values.bfloat16().float() if "bfloat16" in converting else values
    one = amid_nan(torch.ones(1, 1))
    as_a = gemm(converting, torch.empty(8, 1), values[:, None], one)[:, 0]
    as_b = gemm(converting, torch.empty(1, 8), one, amid_nan(values[None]))[0]
    for got in (as_a, as_b):
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("k", [5, 2100])
@pytest.mark.parametrize("n", [7, 100])
def test_beta_is_applied_once(isa, arithmetic, n, k):
    a, b, c, beta = (
        torch.randn(19, k),
        amid_nan(torch.randn(k, n)),
        torch.randn(19, n),
        torch.randn(19),
    )
    assert_product(arithmetic, gemm(arithmetic, c.clone(), a, b, accumulate=True), a, b, c)
    if "int16" in arithmetic:
        with pytest.raises(RuntimeError, match="beta"):
            gemm(arithmetic, c, a, b, beta=beta)
    else:
        got = gemm(arithmetic, c.clone(), a, b, beta=beta)
        assert_product(arithmetic, got, a, b, beta[:, None] * c)


@pytest.mark.parametrize("first", [16, 48, 64])
def test_columns_before_the_first_are_left_alone(isa, arithmetic, first):
    a, b, c = torch.randn(9, 40), amid_nan(torch.randn(40, 130)), torch.full((9, 130), 7.0)
    gemm(arithmetic, c, a, b, first_column=first)
    assert (c[:, :first] == 7).all()
    assert_product(arithmetic, c[:, first:], a, b[:, first:])


@pytest.mark.parametrize("pack_b", [False, True])
def test_the_epilogue_sees_each_finished_element_once(isa, arithmetic, pack_b):
    for m, n, k in itertools.product([1, 8, 25], [1, 17, 48, 100], [3, 2100]):
        a, b, c = torch.randn(m, k), amid_nan(torch.randn(k, n)), torch.randn(m, n)
        biases = {"row_bias": torch.randn(m), "column_bias": torch.randn(n)}
        plain = gemm(arithmetic, c.clone(), a, b, accumulate=True, pack_b=pack_b)
        got = gemm(arithmetic, amid_nan(c), a, b, accumulate=True, pack_b=pack_b, **biases)
        assert got.equal((plain + (biases["row_bias"][:, None] + biases["column_bias"])).relu())
        assert_nothing_else_written(got)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_special_value_reaches_only_its_own_row_or_column(isa, arithmetic, value):
    a, b = torch.randn(20, 71), amid_nan(torch.randn(71, 60))
    a[9, 70], b[0, 17] = value, value
    got = gemm(arithmetic, torch.empty(20, 60), a, b)
    expected = (a[:, :, None] * b).sum(1)
    assert got.isnan().equal(expected.isnan())
    assert got.isfinite().equal(expected.isfinite())


@pytest.mark.parametrize(("m", "n"), [(0, 5), (5, 0)])
def test_an_empty_c_is_no_error(isa, m, n):
    check("float32", m, n, 3)


@pytest.mark.parametrize(
    ("k", "c", "options", "message"),
    [
        (0, torch.empty(4, 40), {}, "k > 0"),
        (3, torch.empty(4, 40), {"first_column": 3}, "first_column % kLanes"),
        (3, torch.empty(4, 40), {"first_column": 48}, "n >= size.first_column"),
        (3, torch.empty(40).expand(4, 40), {}, "row_stride"),
    ],
)
def test_preconditions(isa, arithmetic, k, c, options, message):
    with pytest.raises(RuntimeError, match=message):
        gemm(arithmetic, c, torch.randn(4, k), amid_nan(torch.randn(k, 40)), **options)
