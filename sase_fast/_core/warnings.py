"""Telling the user, once for each cause, what a kernel cannot do."""

import warnings

from . import torch_private

_warned: set[str] = set()


@torch_private.constant_when_compiled
def warn_of_plain(reason: str) -> bool:
    message = f"sase-fast is using plain PyTorch, which is slower, as {reason}"
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return True  # Dynamo needs a result
