"""ONNX Runtime and OpenVINO as peers: a module, exported for inputs of these very sizes."""

import contextlib
import importlib.util
import io
import logging
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from .timing import Step

NAMES = ("onnx", "openvino")


def _exported(model: nn.Module, args: list[Tensor]) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        program = torch.onnx.export(model.eval(), tuple(args), verbose=False)
    assert program is not None
    return program.model_proto.SerializeToString()  # type: ignore[no-any-return]


def onnx(model: nn.Module, args: list[Tensor]) -> Step:
    """The step returns the model's first output."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(_exported(model, args), options)
    feed = {slot.name: t.numpy() for slot, t in zip(session.get_inputs(), args, strict=True)}
    return lambda: session.run(None, feed)[0]


def openvino(model: nn.Module, args: list[Tensor]) -> Step:
    """The model is float32. Its first argument may be bfloat16, and it then runs in that."""
    import openvino

    first, bfloat16 = args[0], args[0].dtype == torch.bfloat16
    args = [first.float(), *args[1:]]
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if bfloat16 else "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # pinning would outlast its turn, and slow the others
    }
    core = openvino.Core()
    arrays: list[Any] = [t.numpy() for t in args]
    graph = core.read_model(_exported(model, args))
    if bfloat16:  # so that it converts neither its input nor its output
        ends = openvino.preprocess.PrePostProcessor(graph)
        for end in (ends.input(0), ends.output(0)):
            end.tensor().set_element_type(openvino.Type.bf16)
        graph, bits = ends.build(), first.contiguous().view(torch.int16).numpy()
        arrays[0] = openvino.Tensor(openvino.Type.bf16, bits.shape)
        arrays[0].data.view(bits.dtype)[:] = bits
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]


def obstacle(name: str, tokens: Tensor, train: bool) -> str | None:
    """Why that peer cannot run, if it is one of these."""
    if name not in NAMES:
        return None
    dtypes = ["float32"] if name == "onnx" else ["float32", "bfloat16"]
    if train or str(tokens.dtype).removeprefix("torch.") not in dtypes or not tokens.is_cpu:
        return f"only {' or '.join(dtypes)} inference on the CPU"
    if not all(map(importlib.util.find_spec, ("onnxruntime", "onnxscript"))):
        return "needs the extra sase-fast[profile]"
    if name == "openvino" and not importlib.util.find_spec("openvino"):
        return "needs `pip install --no-deps openvino`"
    return None
