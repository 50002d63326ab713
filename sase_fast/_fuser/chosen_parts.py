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
from .eager_parts import FIRST_LAYER, INPUT_LAYER, POOLING, SCORER, Key
from .failures import Refused
from .rewrite import Rewrite
from .scorer_match import ScorerMatch, second_layers

# From this many hops on, the softmax and the sum repay making the hidden layer twice. Below it, a
# kernel that gives only the scores loses little on the softmax that it takes of them.
MANY_HOPS = 64

# The scores of a scorer that is fused alone are copied and transposed. Beyond a few hops, its first
# layers need this many weights for each hop to repay that, or half as many if padding is skipped.
FEW_HOPS, WEIGHTS_PER_HOP = 8, 256


def _weight_size(rewrite: Rewrite) -> Any:
    return symbolic(rewrite.match.first.weight.value.tensor.numel())


def _key(kind: str, rewrite: Rewrite) -> Key:
    return Key(kind, _weight_size(rewrite))


def _kind(rewrite: Rewrite) -> str:
    return SCORER if rewrite.region.scorer_alone and not rewrite.region.sum else POOLING


def _hops(rewrite: Rewrite) -> Any:
    return sympy.Mul(*(axis.size for axis in rewrite.match.r))


def _gains(rewrite: Rewrite) -> bool:
    hops = _hops(rewrite)
    many = not hops.is_number or hops >= MANY_HOPS
    return bool(
        many if rewrite.region.split else not (many and isinstance(rewrite.match, ScorerMatch))
    )


def _first_layer_gains_more(rewrite: Rewrite) -> bool:
    """In FusedLinear's kernel, than this scorer does in the pooling's."""
    weights = _weight_size(rewrite) * (2 if rewrite.match.gate else 1)
    per_hop = WEIGHTS_PER_HOP // 2 if rewrite.region.mask else WEIGHTS_PER_HOP
    spare = weights - per_hop * (_hops(rewrite) - FEW_HOPS)
    return bool(rewrite.region.scorer_alone and spare.is_negative)


@with_eager_layers
class ChosenParts:
    def __init__(self, keys: Collection[Key], precision: str) -> None:
        self.keys, self.precision = keys, precision
        self.fused: set[Key] = set()  # in any graph so far

    def _candidates(self, trace: AtenTrace) -> Iterator[Rewrite]:
        yield from rewrites_of(trace, eager=True)
        for product in second_layers(trace):
            with suppress(NoMatch):
                yield Rewrite(ScorerMatch(trace, product, product))

    def _rewrites(self, trace: AtenTrace) -> tuple[list[Rewrite], set[fx.Node]]:
        """Those to apply, and the scorers' first layers that are to be fused in place of others."""
        chosen: list[Rewrite] = []
        first_layers: set[fx.Node] = set()
        taken: set[fx.Node] = set()
        fusable = {layer.nodes[0] for layer in input_layer.input_layers(trace)}
        for rewrite in self._candidates(trace):
            nodes = {*rewrite.nodes, *rewrite.region.shared}
            wanted = any(_key(kind, rewrite) in self.keys for kind in (POOLING, SCORER))
            if not wanted or not _gains(rewrite) or nodes & taken:
                continue
            taken |= nodes
            if nodes & fusable and _first_layer_gains_more(rewrite):
                first_layers |= nodes & fusable
            else:
                chosen.append(rewrite)
        return sorted(chosen, key=lambda rewrite: rewrite.region.place), first_layers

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
            rewrites, first_layers = self._rewrites(trace)
            fused |= {_key(_kind(rewrite), rewrite) for rewrite in rewrites}
            apply(trace, rewrites, self.precision)
            for layer in input_layer.input_layers(trace):
                kind = FIRST_LAYER if layer.nodes[0] in first_layers else INPUT_LAYER
                if (key := Key(kind, layer.weight_size)) in self.keys or kind == FIRST_LAYER:
                    input_layer.replace(trace.module.graph, layer, self.precision)
                    fused.add(key)
        run = torch_private.as_eager(module)
        self.fused |= fused
        return run
