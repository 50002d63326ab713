"""What users do with the things they stored. A release's answers are recorded beside its files."""

import torch

EVERY_OUTPUT = {"return_attention": True, "return_penalty": True, "return_scores": True}
CARD = "NVIDIA H100 80GB HBM3"
TEXTS = ["A warm, funny film", "dull", ""]


def tokens(batch=3, n=7):
    """The same numbers under any torch, which its generator does not promise."""
    return torch.arange(batch * n * 6.0).mul(0.7).sin().view(batch, n, 6).requires_grad_()


def padded(kind, *lengths):
    """Tokens, and their padding as a mask, lengths or cu_seqlens."""
    h, lengths = tokens(len(lengths), max(lengths)), torch.tensor(lengths)
    mask = torch.arange(h.shape[1]) < lengths[:, None]
    if kind == "cu_seqlens":
        return h[mask].detach().requires_grad_(), torch.cat([lengths[:1] * 0, lengths.cumsum(0)])
    return h, mask if kind == "mask" else lengths


def with_gradients(outputs, module, *inputs):
    loss = sum(t.float().nan_to_num(neginf=0).sin().sum() for t in outputs)
    gradients = torch.autograd.grad(loss, [*inputs, *module.parameters()])
    return [t.detach() for t in outputs] + list(gradients)


def module(pool):
    h, mask = padded("mask", 7, 0, 4)
    return with_gradients(pool.eval()(h, mask, **EVERY_OUTPUT), pool, h)


def program(loaded, kind):
    h, given = padded(kind, 2, 9, 0, 5)  # not the sizes that it was exported with
    return with_gradients(loaded(h, given), loaded, h)


def stream(half_filled, dtype):
    with torch.no_grad():
        before = half_filled.result()
        half_filled.update(tokens(3, 4).to(dtype), lengths=[4, 1, 0])
        return before, half_filled.result()


def network(net, sides=1):
    ids, lengths = torch.tensor([[1, 2, 3, 4], [4, 2, 0, 0]]), torch.tensor([4, 2])
    return with_gradients(net.eval()(*[ids, lengths] * sides), net)


def text_model(model):
    return model.probabilities(TEXTS), model.embed(TEXTS)


PICKLES = {
    "module": module,
    "stream": lambda stored: stream(stored, torch.float32),
    "stream-16": lambda stored: stream(stored, torch.bfloat16),
    "encoder": network,
    "classifier": network,
    "pair-classifier": lambda stored: network(stored, sides=2),
    "text-model": text_model,
    "fx-module": lambda graph: program(graph, "mask"),
    "fx-function": lambda graph: program(graph, "mask"),
}
