"""One layer as ONNX's own LSTM or GRU node, which takes lengths and any number of steps."""

import torch
from torch import Tensor

from .types import Inputs, Options, Outputs

# torch's gates, in ONNX's order.
_LSTM_GATES, _GRU_GATES = (0, 3, 1, 2), (1, 0, 2)


def layer(x: Inputs, options: Options) -> Outputs:
    assert x.w_ih is not None  # only the split route has none

    def both(forward: Tensor, reverse: Tensor | None) -> Tensor:
        gates = torch.stack([forward] if reverse is None else [forward, reverse])
        chunks = gates.unflatten(1, (options.gates, x.units)).unbind(1)
        return torch.cat([chunks[i] for i in (_LSTM_GATES if options.lstm else _GRU_GATES)], 1)

    bias = None
    if x.b_ih is not None and x.b_hh is not None:
        bias = torch.cat([both(x.b_ih, x.b_ih_reverse), both(x.b_hh, x.b_hh_reverse)], 1)
    n, batch, _ = x.x.shape
    lengths = None if x.lengths is None else x.lengths.clamp(0, n).int()
    initial = [x.h0, x.c0] if options.lstm else [x.h0]
    weights = both(x.w_ih, x.w_ih_reverse), both(x.w_hh, x.w_hh_reverse), bias
    direction = "bidirectional" if x.directions == 2 else "forward"
    attributes = {"hidden_size": x.units, "direction": direction}
    state = x.directions, batch, x.units
    output, *last = torch.onnx.ops.symbolic_multi_out(
        "LSTM" if options.lstm else "GRU",
        [x.x, *weights, lengths, *initial],
        attributes if options.lstm else attributes | {"linear_before_reset": 1},  # type: ignore[arg-type]
        dtypes=[x.x.dtype] * (1 + len(initial)),
        shapes=[(n, *state), *[state] * len(initial)],
    )
    if lengths is not None:  # ONNX does not say what state an empty sequence ends with
        pairs = zip(last, initial, strict=True)
        last = [t.where(lengths[:, None] > 0, 0 if first is None else first) for t, first in pairs]
    return Outputs(output.transpose(1, 2).flatten(2), last[0], last[1] if options.lstm else None)
