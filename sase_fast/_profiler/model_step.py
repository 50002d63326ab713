"""One step of a user's model, in inference or training, run by the model or by a compiled one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._fuser import torch_private
from .._fuser.restore import call_with_copied_containers, modules_of, restoring_state
from .agreement import named_tensors

Named = dict[str, Tensor]


def _as_leaf(t: Tensor) -> Tensor:
    return t if t.grad_fn is None else t.detach().requires_grad_()


class ModelStep:
    def __init__(self, model: Any, inputs: Any, keywords: dict[str, Any], train: bool) -> None:
        self.model, self.train = model, train
        self.inputs, self.keywords = inputs, keywords
        self.modules = modules_of(model, inputs, keywords)
        if train:  # an input with a history becomes a leaf, whose gradient can then be compared
            self.inputs, self.keywords = torch_private.tree_map_only(
                Tensor, _as_leaf, (inputs, keywords)
            )
        self.known = dict(named_tensors(self.inputs, "input"))
        for name, value in self.keywords.items():
            self.known |= named_tensors(value, name)
        if train and (made := [name for name, t in self.known.items() if t.grad_fn]):
            raise ValueError(f"{made[0]} has a history that backward would free; detach it")
        for module in self.modules:  # the outermost name comes first
            ids = set(map(id, self.known.values()))
            for name, weight in module.named_parameters():
                if id(weight) not in ids:
                    self.known[name if name not in self.known else f"{name}, {len(ids)}"] = weight
        self._gradients_before: dict[Tensor, Tensor | None] = {}
        self._grad_outputs: dict[Any, Tensor] = {}

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Sets the modes. Each block starts from the same weights, buffers and random state."""
        with (
            restoring_state(self.model, self.inputs, self.keywords),
            torch_private.not_compiled_in_place(self.modules),
            torch.set_grad_enabled(self.train),
        ):
            for module in reversed(self.modules):  # an outer train() has the last word
                module.train(self.train)
            try:
                yield
            finally:
                while self._gradients_before:
                    leaf, gradient = self._gradients_before.popitem()
                    leaf.grad = gradient

    def _gradient_on(self, name: str, output: Tensor) -> Tensor:
        """Random, as a plain sum has no gradient through a softmax or a normalisation."""
        if (key := (name, output.shape)) not in self._grad_outputs:
            generator = torch.Generator().manual_seed(len(self._grad_outputs))
            self._grad_outputs[key] = torch.randn(output.shape, generator=generator).to(output)
        return self._grad_outputs[key]

    def _set_gradients_aside(self, outputs: list[Tensor]) -> None:
        """Those of the weights and inputs, and of any other leaf that the outputs depend on."""
        steps = torch_private.autograd_nodes(outputs)
        reached = [step.variable for step in steps if hasattr(step, "variable")]
        for leaf in [*self.known.values(), *reached, *outputs]:
            if leaf.is_leaf and leaf.requires_grad:
                self._gradients_before.setdefault(leaf, leaf.grad)

    def run(self, forward: Any, first: bool = False) -> Named:
        """Returns the outputs. `first` is for each `forward`'s first run in a block."""
        outputs = dict(
            named_tensors(
                call_with_copied_containers(forward, self.inputs, self.keywords), "output"
            )
        )
        if not outputs:
            raise ValueError(
                "the model returns no tensor; pass a function that returns its results"
            )
        if self.train:
            free = {name: t for name, t in outputs.items() if t.requires_grad}
            if not free:
                raise ValueError("got train=True, but no output of the model needs a gradient")
            if first:
                self._set_gradients_aside([*free.values()])
            for leaf in self._gradients_before:
                leaf.grad = None
            # Not autograd.grad, which reentrant checkpointing refuses.
            torch.autograd.backward([*free.values()], [self._gradient_on(*x) for x in free.items()])
        return outputs

    def results(self, forward: Any) -> tuple[Named, Named]:
        """The outputs and the gradients of one run."""
        with self.isolated():
            outputs = {name: t.detach().clone() for name, t in self.run(forward, True).items()}
            names = {t: name for name, t in self.known.items()}
            return outputs, {
                f"gradient of {names.setdefault(leaf, f'tensor {id(leaf):#x}')}": leaf.grad
                for leaf in self._gradients_before
                if leaf.grad is not None
            }
