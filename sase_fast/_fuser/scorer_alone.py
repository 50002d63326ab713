"""When the kernel may replace only the scorer, as the model could notice any more.

Replacing the scorer alone is always exact: the model's own temperature, mask and softmax then
run on the kernel's scores. So does its sum, unless weighted_sum.py takes that.
"""

from collections.abc import Iterable

import torch

from .aten_trace import Value
from .axes import NoMatch, origin
from .match import Match
from .torch_private import storage_id

_LATER = "scores", "masking", "exponentials", "attention"
_SAFE_SCALES = 1e-12, 1e12  # that take no weight of float32 or bfloat16 out of its range


def _is_observed(match: Match, values: Iterable[Value]) -> bool:
    return any(map(match.trace.is_observed, values))


def _has_other_users(values: set[Value], own: set[Value]) -> bool:
    """Autograd detaches what it saves, and nothing uses that."""
    users = {user for value in values for user in value.users} - own
    return any(user.op != "detach" or user.node for user in users)


def why_scorer_alone(match: Match, reads_scores: bool) -> str | None:
    """`reads_scores` is whether the model has another use for them, at any step."""
    scores = storage_id(match.s.value.tensor)  # the product inside their layer has it too
    if _is_observed(match, (v for v in match.stages["hidden"] if storage_id(v.tensor) != scores)):
        raise NoMatch("the hidden layer is returned or hooked, so its gradient has to stay")
    if match.scorer_alone:
        return match.scorer_alone
    if _is_observed(match, (value for name in _LATER for value in match.stages[name])):
        return "the scores or the attention are returned, hooked or detached"
    if not match.softmax_form.stable:
        return "the hand-written softmax may overflow, or has a floor or a factor"
    if match.scale is None:
        return "the temperature is no constant"
    scaled = match.scale != 1
    if scaled and (
        match.dtype == torch.float16 or not _SAFE_SCALES[0] < abs(match.scale) < _SAFE_SCALES[1]
    ):
        return f"the temperature could take the weights out of the range of {match.dtype}"
    if reads_scores and (scaled or match.mask):
        return "the scores are used elsewhere too"
    return None


def kernel_has_the_same_attention(match: Match, applies_mask: bool) -> bool:
    """Whether the softmax that the kernel takes of the scorer's scores is the model's."""
    if match.scorer_alone or (match.mask and not applies_mask):
        return False
    rounds_scores = match.dtype != torch.float32  # in the model, but not in the kernel
    return match.softmax_form.stable and match.scale == 1 and not rounds_scores


def ignores_padding(match: Match) -> bool:
    """Whether nothing that follows the scorer depends on the scores of padding."""
    mask, trace, stages = match.mask, match.trace, match.stages
    if mask is None or mask.masking.added:
        return False
    if mask.masking.multiplied and match.softmax_form.shifted:
        return False
    unmasked, own = set(stages["scores"]), set().union(*stages.values())
    if mask.masking.multiplied:
        unmasked |= {value for value in stages["exponentials"] if origin(value).op == "exp"}
    last = max(user.step for value in unmasked for user in value.users if user in own)
    for value in unmasked:
        overwritten = last in trace.writes(value)  # by a mask that works in place
        if any(not overwritten or node < trace.nodes[last] for node in trace.observers_of(value)):
            return False
    between = trace.nodes[match.s.value.step + 1 : last]
    others = {node for node in between if trace.result.get(node) not in own}
    mutators = {*trace.writers, *trace.autograd_mutators}
    return not (others & mutators or _has_other_users(unmasked, own))
