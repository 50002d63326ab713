"""What a type checker tells a user of the public functions' results."""

import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = """
import numpy
from torch import Tensor
from typing_extensions import assert_type

import sase_fast
from sase_fast import Route, StreamingPool, StructuredSelfAttention, attention_pool, get_route
from sase_fast.distributed import sequence_parallel_pool

Several = tuple[Tensor, ...]
Pair = tuple[Tensor, Tensor]


def use(pool: StructuredSelfAttention, t: Tensor, flag: bool, any_stream: StreamingPool) -> None:
    assert_type(attention_pool(t, t, t), Tensor)
    assert_type(attention_pool(t, t, t, t, t, lengths=[1], return_scores=False), Tensor)
    assert_type(attention_pool(t, t, t, return_attention=True), Several)
    assert_type(attention_pool(t, t, t, return_attention=flag, return_penalty=True), Several)
    assert_type(attention_pool(t, t, t, mask=t, return_scores=True), Several)
    assert_type(attention_pool(t, t, t, return_penalty=flag), Tensor | Several)
    attention_pool(t, t, t, length=[1])  # type: ignore[call-overload]

    assert_type(pool(t, t), Tensor)
    assert_type(pool.forward(t, cu_seqlens=t, values=t), Tensor)
    assert_type(pool(t, return_attention=True), Several)
    assert_type(pool(t, return_penalty=True, return_scores=True), Several)
    assert_type(pool(t, return_scores=flag), Tensor | Several)
    pool(t, [5, 3])  # type: ignore[call-overload]

    assert_type(StreamingPool(pool).result(), Tensor)
    assert_type(StreamingPool(pool, return_penalty=True).result(), Pair)
    assert_type(StreamingPool(pool, return_penalty=flag).result(), Tensor | Pair)
    assert_type(sequence_parallel_pool(pool, t), Tensor)
    assert_type(sequence_parallel_pool(pool, t, return_penalty=True), Pair)
    assert_type(sequence_parallel_pool(pool, t, return_penalty=flag), Tensor | Pair)
    assert_type(get_route(pool, t), Route)
    assert_type(pool(t, lengths=numpy.array([1, 2])), Tensor)
    assert_type(sase_fast.compare(pool, t), sase_fast.Comparison)
    assert_type(sase_fast.LSTM(1, 1)(t, (t, t), lengths=[1]), tuple[Tensor, Pair])
    assert_type(sase_fast.GRU(1, 1)(t, lengths=t), Pair)
    sase_fast.typo  # type: ignore[attr-defined]
"""


@pytest.mark.slow
def test_results_have_their_types(tmp_path, python):
    pytest.importorskip("mypy")
    shutil.copytree(ROOT / "sase_fast", tmp_path / "sase_fast")
    (tmp_path / "program.py").write_text(PROGRAM)
    # As for an installed package, only the user's file is judged. An idle `ignore` is an error.
    done = python("-m", "mypy", "--strict", "--follow-imports=silent", "program.py")
    assert done.returncode == 0, done.stdout + done.stderr
