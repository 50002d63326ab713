"""The backend behind `optimize`. It fuses the parts that an eager run chose, and no others."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import sympy
from torch import Tensor, fx, nn

from . import input_layer, torch_private
from .aten_trace import AtenTrace
from .axes import NoMatch, symbolic
from .backend import apply, rewrites_of
from .deferred_layers import with_eager_layers
from .eager_parts import INPUT_LAYER, POOLING, SCORER, Key
from .failures import Refused
from .rewrite import Rewrite
from .scorer_match import ScorerMatch, second_layers

# From this many hops on, the softmax and the sum repay making the hidden layer twice. Below it, a
# kernel that gives only the scores loses little on the softmax that it takes of them.
MANY_HOPS = 64


def _key(kind: str, rewrite: Rewrite) -> Key:
    return Key(kind, symbolic(rewrite.match.first.weight.value.tensor.numel()))


def _gains(rewrite: Rewrite) -> bool:
    hops = sympy.Mul(*(axis.size for axis in rewrite.match.r))
    many = not hops.is_number or hops >= MANY_HOPS
    return bool(
        many if rewrite.region.split else not (many and isinstance(rewrite.match, ScorerMatch))
    )


@with_eager_layers
class ChosenParts:
    def __init__(self, keys: Collection[Key], precision: str) -> None:
        self.keys, self.precision = keys, precision
        self.fused: set[Key] = set()  # in any graph so far

    def _candidates(self, trace: AtenTrace) -> Iterator[Rewrite]:
        yield from rewrites_of(trace)
        for product in second_layers(trace):
            with suppress(NoMatch):
                yield Rewrite(ScorerMatch(trace, product, product))

    def _rewrites(self, trace: AtenTrace) -> list[Rewrite]:
        chosen: list[Rewrite] = []
        taken: set[fx.Node] = set()
        for rewrite in self._candidates(trace):
            nodes = {*rewrite.region.nodes, *rewrite.region.shared}
            wanted = any(_key(kind, rewrite) in self.keys for kind in (POOLING, SCORER))
            if wanted and _gains(rewrite) and not nodes & taken:
                chosen.append(rewrite)
                taken |= nodes
        return sorted(chosen, key=lambda rewrite: rewrite.region.place)

    def __call__(self, module: fx.GraphModule, _: list[Any]) -> Any:
        # Dynamo replays such changes wrongly, as on a deque's maxlen, or compiles anew after each.
        for cls in torch_private.changed_types():
            if (
                cls is not dict
                and issubclass(cls, Collection)
                and not issubclass(cls, nn.Module | Tensor)
            ):
                raise Refused(f"its module changes a {cls.__name__}, which Dynamo may get wrong")
        fused = set()
        for trace in AtenTrace(module).with_subgraphs():
            rewrites = self._rewrites(trace)
            fused |= {_key(SCORER if r.region.scorer_alone else POOLING, r) for r in rewrites}
            apply(trace, rewrites, self.precision)
            for layer in input_layer.input_layers(trace):
                if (key := Key(INPUT_LAYER, layer.weight_size)) in self.keys:
                    input_layer.replace(trace.module.graph, layer, self.precision)
                    fused.add(key)
        run = torch_private.as_eager(module)
        self.fused |= fused
        return run
