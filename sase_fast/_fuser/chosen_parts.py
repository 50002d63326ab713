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

# But those scores are also copied and transposed. Beyond a few hops, the first layer needs this
# many weights for each hop to repay that. If it has fewer, FusedLinear's kernel takes it alone.
FEW_HOPS, WEIGHTS_PER_HOP = 8, 256


def _key(kind: str, rewrite: Rewrite) -> Key:
    return Key(kind, symbolic(rewrite.match.first.weight.value.tensor.numel()))


def _gains(rewrite: Rewrite) -> bool:
    match, region = rewrite.match, rewrite.region
    hops = sympy.Mul(*(axis.size for axis in match.r))
    many = bool(not hops.is_number or hops >= MANY_HOPS)
    if not region.scorer_alone:
        return many or not region.split
    if many and isinstance(match, ScorerMatch):
        return False
    weights = _key(SCORER, rewrite).weight_size * (2 if match.gate else 1)
    return bool((weights - WEIGHTS_PER_HOP * (hops - FEW_HOPS)).is_nonnegative)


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

    def _rewrites(self, trace: AtenTrace) -> tuple[list[Rewrite], set[Key]]:
        """Those to apply, and the scorers of which only the first layer is to be fused."""
        chosen: list[Rewrite] = []
        declined: set[Key] = set()
        taken: set[fx.Node] = set()
        for rewrite in self._candidates(trace):
            nodes = {*rewrite.region.nodes, *rewrite.region.shared}
            wanted = any(_key(kind, rewrite) in self.keys for kind in (POOLING, SCORER))
            if not wanted or nodes & taken:
                continue
            if _gains(rewrite):
                chosen.append(rewrite)
                taken |= nodes
            elif rewrite.region.scorer_alone:
                declined.add(_key(SCORER, rewrite))
        return sorted(chosen, key=lambda rewrite: rewrite.region.place), declined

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
            rewrites, declined = self._rewrites(trace)
            fused |= {_key(SCORER if r.region.scorer_alone else POOLING, r) for r in rewrites}
            apply(trace, rewrites, self.precision)
            layers = declined | {key for key in self.keys if key.kind == INPUT_LAYER}
            for layer in input_layer.input_layers(trace):
                if keys := {key for key in layers if key.weight_size == layer.weight_size}:
                    input_layer.replace(trace.module.graph, layer, self.precision)
                    fused |= keys
        run = torch_private.as_eager(module)
        self.fused |= fused
        return run
