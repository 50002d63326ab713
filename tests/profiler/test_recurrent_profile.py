"""`sase-fast profile` on the LSTM and the GRU."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from commands import fails, succeeds
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

from sase_fast._profiler import recurrent, runtimes

SMALL = "--batch=3", "--input-dim=5", "--units=4", "--rounds=1"


def problem(name, train=False):
    w = replace(recurrent.WORKLOADS[name], batch=3, n=12, d=5, units=4)
    return recurrent.make_problem(w, torch.device("cpu"), torch.float32, train)


@pytest.mark.parametrize("name", ["lstm-paper", "gru-paper"])
def test_eager_gives_our_output_and_gradients(name):
    p = problem(name, train=True)
    output, *weights, dx = recurrent.fused(p)()
    packed = [pack_padded_sequence(t, p.lengths).data for t in (output, dx)]
    assert_close([*recurrent.PEERS["eager"](p)()], [packed[0], *weights, packed[1]])


@pytest.mark.slow
@pytest.mark.parametrize("peer", runtimes.NAMES)
@pytest.mark.parametrize("name", ["lstm-paper", "gru-paper", "lstm-dense"])
def test_the_runtimes_give_our_output(name, peer):
    p = problem(name)
    if reason := runtimes.obstacle(peer, p.h, p.train):
        pytest.skip(reason)
    assert_close(torch.tensor(recurrent.PEERS[peer](p)()), recurrent.fused(p)())


def test_the_error_tells_a_layer_that_reads_padding():
    p = problem("lstm-paper", train=True)
    assert max(recurrent.errors(p, recurrent.fused(p)).values()) < 1e-5
    assert min(recurrent.errors(p, recurrent.PEERS["padded"](p)).values()) > 1e-2


def test_a_run_and_its_baseline():
    command = "profile", "--workload=gru-paper", *SMALL, "--length=10", "--train", "--peers=all"
    assert "bidirectional GRU, B=3 n=10 d=5 units=4" in succeeds(*command, "--json=out.json")
    stored = json.loads(Path("out.json").read_bytes())
    (run,) = stored["runs"]
    assert [*run["timings"]] == ["sase-fast", "eager", "padded"]
    assert (run["tokens"], run["flops"]) == (16, 6 * 16 * 2 * 12 * 9)
    run["timings"]["eager"]["ratio"] /= 1000
    Path("out.json").write_text(json.dumps(stored))
    assert "ok: " in succeeds(*command, "--baseline=out.json")
    assert "no run of this operation" in fails(
        "profile", "--workload=single", "--baseline=out.json"
    )


def test_a_sweep():
    succeeds("profile", "--workload=lstm-dense", *SMALL, "--sweep=3,9", "--plot=out.svg")
    assert "units=4" in Path("out.svg").read_text()


@pytest.mark.parametrize(
    "flag", ["--hops=2", "--gated", "--recompute", "--route=split", "--backend=cpp", "--peers=sdpa"]
)
def test_the_poolings_flags_are_refused(flag):
    assert "does not apply to the workload lstm-single" in fails(
        "profile", "--workload=lstm-single", flag
    )


def test_the_pooling_has_no_units():
    assert "--units does not apply" in fails("profile", "--units=4")
