"""Telling the user, once for each cause, that plain PyTorch stands in for a kernel."""

import warnings

from .. import _torch

_warned: set[str] = set()


@_torch.constant_when_compiled
def warn_once(reason: str) -> bool:
    if reason not in _warned:
        _warned.add(reason)
        message = f"sase-fast is using plain PyTorch, which is slower, as {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return True  # Dynamo needs a result
