"""The pooling and its hand-written equal, and the ways to ask for the gradient of their A or S."""

import torch
from torch.autograd.graph import get_gradient_edge

FLAGS = {"A": "return_attention", "P": "return_penalty", "S": "return_scores"}
LENGTHS = [7, 3, 5]


def by_hand(pool, h, mask, values=None):
    """Its padding holds zeros, where the layer's gradients are 0 whatever it holds."""
    t = pool.ws1(h).tanh() * pool.gate(h).sigmoid()
    s = pool.ws2(t).mT.masked_fill(~mask[:, None], -torch.inf)
    a = s.softmax(-1)
    p = (a @ a.mT - torch.eye(a.shape[1], device=a.device)).square().sum((1, 2))
    return {"M": a @ (h if values is None else values), "A": a, "P": p, "S": s}


def example(device="cpu", batch=3):
    mask = (torch.arange(7) < torch.tensor(LENGTHS[:batch])[:, None]).to(device)
    return (torch.randn(batch, 7, 6, device=device) * mask[:, :, None]).requires_grad_(), mask


def ours(pool, h, mask, outputs, form="batch", **options):
    options |= {FLAGS[name]: True for name in outputs[1:]}
    if form == "packed":
        results = pool(h[mask], cu_seqlens=[0, 7, 10, 15], **options)
    else:
        results = pool(h[0], **options) if form == "unbatched" else pool(h, mask, **options)
    return dict(zip(outputs, results, strict=True))


def loss_of(out, outputs):
    return sum(out[name].sin().sum() for name in outputs if name in "MP")


def halve_the_positive(grad):
    return torch.where(grad > 0, grad / 2, grad)


def _retained(loss, t, leaves):
    t.retain_grad()
    loss.backward()
    return [t.grad, *(leaf.grad for leaf in leaves)]


def _hooked(hook):
    def ask(loss, t, leaves):
        t.register_hook(hook)
        return torch.autograd.grad(loss, [t, *leaves])

    return ask


def _in_two_steps(loss, t, leaves):
    (grad,) = torch.autograd.grad(loss, t)
    return [grad, *torch.autograd.grad(t, leaves[1:], grad)]


def _trained_on(loss, t, leaves):
    (grad,) = torch.autograd.grad(loss, t, create_graph=True)
    return [grad, *torch.autograd.grad((grad * t.exp()).square().sum(), leaves)]


def _in_a_penalty(order):
    """The last backward also reaches A through the softmax's own backward."""

    def ask(loss, t, leaves):
        for _ in range(order - 1):
            (slope,) = torch.autograd.grad(loss, leaves[0], create_graph=True)
            loss = slope.float().norm()
        return _hooked(lambda grad: grad / 2)(loss, t, leaves)

    return ask


ASKING = {
    "retain_grad": _retained,
    "grad": lambda loss, t, leaves: torch.autograd.grad(loss, t),
    "edge": lambda loss, t, leaves: torch.autograd.grad(loss, get_gradient_edge(t)),
    "a loss on it": lambda loss, t, leaves: torch.autograd.grad(loss + t.exp().sum(), leaves)[::-1],
    "hook": _hooked(halve_the_positive),
    "hook in place": _hooked(lambda grad: grad.mul_(3)),
    "two steps": _in_two_steps,
    "second derivative": _trained_on,
    "gradient penalty": _in_a_penalty(order=2),
    "third derivative": _in_a_penalty(order=3),
}
