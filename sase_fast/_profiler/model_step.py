"""One step of a user's model, in inference or training, run by the model or by a compiled one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._fuser import torch_private
from .._fuser.restore import call_with_copied_containers, modules_of, saved_state
from .._optimize import undo
from .agreement import named_tensors

Named = dict[str, Tensor]


def _as_leaf(t: Tensor) -> Tensor:
    return t if t.grad_fn is None else t.detach().requires_grad_()


class Function(nn.Module):
    """A function, as the forward of a module that holds the modules which it uses."""

    def __init__(self, function: Any, modules: list[nn.Module]) -> None:
        super().__init__()
        self.function = function
        inner = {id(child) for module in modules for child in module.children()}
        for i, module in enumerate(module for module in modules if id(module) not in inner):
            self.add_module(f"{type(module).__name__}{i or ''}", module)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class ModelStep:
    def __init__(self, model: Any, inputs: Any, keywords: dict[str, Any], train: bool) -> None:
        self.model, self.train = model, train
        self.inputs, self.keywords = inputs, keywords
        self.modules = modules_of(model, inputs, keywords)
        self.root = model if isinstance(model, nn.Module) else Function(model, self.modules)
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
        """Sets the modes. Each block starts unoptimised, with the same weights and random state."""
        with (
            saved_state(self.model, self.root, self.inputs, self.keywords),
            torch_private.not_compiled_in_place(self.modules),
            torch.set_grad_enabled(self.train),
        ):
            undo(self.root)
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

    def results(self, prepare: Callable[[], Any]) -> tuple[Named, Named]:
        """The outputs and the gradients of one run of the forward that `prepare` returns."""
        with self.isolated():
            for module in self.modules:
                if isinstance(module, nn.RNNBase):
                    module.dropout = 0.0
            forward = prepare()
            outputs = {name: t.detach().clone() for name, t in self.run(forward, True).items()}
            names = {t: name for name, t in self.known.items()}
            return outputs, {
                f"gradient of {names.setdefault(leaf, f'tensor {id(leaf):#x}')}": leaf.grad
                for leaf in self._gradients_before
                if leaf.grad is not None
            }
