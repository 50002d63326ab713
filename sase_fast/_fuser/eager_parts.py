"""The steps of an eager run that make up each pooling, its scorer, and the layer that feeds it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .._core.activations import ACTIVATIONS as FUSED_ACTIVATIONS
from .eager_detect import ACTIVATIONS, PRODUCTS, Detection, PoolingDetector
from .eager_trace import Step

_VIEWS = {
    *("view", "_unsafe_view", "_reshape_alias", "unsqueeze", "squeeze", "permute", "transpose"),
    *("t", "expand", "select", "slice", "alias", "detach", "clone", "_to_copy"),
}
_DROPOUT = {"native_dropout", "empty_like", "bernoulli", "div", "mul"}
_OUR_POOLING = {"pool_v2", "pool_chained"}

POOLING, SCORER, INPUT_LAYER = "pooling", "scorer", "input layer"
FIRST_LAYER = "scorer's first layer"  # never chosen itself, but it may be fused in a scorer's place


class Key(NamedTuple):
    """How a graph's operations are known for a part's. Should others be as large, fusing them is
    just as exact. The size survives casts, copies and reparametrisations, as no identity would."""

    kind: str
    weight_size: int  # of its first layer


@dataclass(eq=False)
class Part:
    kind: str
    steps: set[Step]
    first_layers: list[Step]  # their products
    detection: Detection | None  # None before a StructuredSelfAttention

    @property
    def work(self) -> int:
        return sum(step.work for step in self.steps)

    @property
    def keys(self) -> set[Key]:
        """The run does not show which operand is the weight."""
        return {Key(self.kind, size) for step in self.first_layers for size in step.sizes}


def _walk_back(
    start: Iterable[Step | None], through: Callable[[Step], bool]
) -> tuple[set[Step], set[Step]]:
    """The steps that were passed, and those at which the walk stopped."""
    passed: set[Step] = set()
    ends: set[Step] = set()
    left = list(start)
    while left:
        if (step := left.pop()) is None or step in passed:
            continue
        if through(step):
            passed.add(step)
            left += step.sources
        else:
            ends.add(step)
    return passed, ends


def _views_for(product: Step) -> set[Step]:
    """The transposes and copies that its own line of code makes."""
    return _walk_back(product.sources, lambda s: s.op in _VIEWS and s.frames == product.frames)[0]


def _layers_of(activations: set[Step]) -> tuple[set[Step], list[Step]]:
    """All steps from the products to the activations, and those products."""
    sources = [source for step in activations for source in step.sources]
    passed, ends = _walk_back(sources, lambda step: step.op in _VIEWS or step.op == "add")
    products = [step for step in ends if step.op in PRODUCTS]
    return {*activations, *passed, *products}.union(*map(_views_for, products)), products


def first_layer_of(scorer: Part) -> Part:
    """With its activation, and without a gate."""
    steps, products = _layers_of({step for step in scorer.steps if step.op in FUSED_ACTIVATIONS})
    return Part(FIRST_LAYER, steps, products or scorer.first_layers, scorer.detection)


def _input_layer(sources: list[Step | None], detection: Detection | None) -> Iterator[Part]:
    passed, ends = _walk_back(sources, lambda step: step.op in _VIEWS | _DROPOUT)
    for activation in (step for step in ends if step.op in FUSED_ACTIVATIONS):
        steps, products = _layers_of({activation})
        if [step.op for step in products] in (["addmm"], ["mm"]):
            # Its dropout follows at once. Later steps, such as views, may be another module's.
            draws = [step for step in passed if step.op in ("bernoulli", "native_dropout")]
            steps |= {s for s in passed if s.op in _DROPOUT} if draws else set()
            yield Part(INPUT_LAYER, steps, products, detection)


def _parts_of(detector: PoolingDetector, found: Detection) -> Iterator[Part]:
    def is_between(step: Step) -> bool:
        return detector.follows_an_activation(step) and step.op not in ACTIVATIONS

    to_softmax, ends = _walk_back([found.softmax], lambda s: s is found.softmax or is_between(s))
    hidden, first = _layers_of({step for step in ends if step.op in ACTIVATIONS})
    assert found.total is not None
    yield Part(
        POOLING, to_softmax | hidden | _descendants(found.softmax, found.total), first, found
    )

    # The first products or sums after the activations. A hand-written softmax has a later sum.
    second = [step for step in to_softmax if step.op in PRODUCTS or step.op == "sum"]
    second = [step for step in second if not _walk_back(step.sources, is_between)[0] & {*second}]
    scorer = {*second, *_walk_back([s for step in second for s in step.sources], is_between)[0]}
    if first and second:
        yield Part(SCORER, scorer | hidden, first, found)
    yield from _input_layer([source for step in first for source in step.sources], found)


def _descendants(first: Step, last: Step) -> set[Step]:
    """The steps on the ways from one to the other."""
    before, _ = _walk_back([last], lambda step: step.number > first.number)
    found = {first}
    for step in sorted(before, key=lambda step: step.number):
        if found.intersection(step.sources):
            found.add(step)
    return found


def parts_of(steps: list[Step]) -> list[Part]:
    """A pooling comes before its scorer. A layer that feeds several is listed once."""
    detector = PoolingDetector(steps)
    parts = [part for found in detector.detections for part in _parts_of(detector, found)]
    for step in steps:
        if step.op in _OUR_POOLING:
            parts += _input_layer(step.sources[:1], None)
    distinct = {part.first_layers[0] if part.kind == INPUT_LAYER else part: part for part in parts}
    return list(distinct.values())
