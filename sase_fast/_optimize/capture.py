"""One module's forward under Dynamo, and the way back to eager if that fails or gains nothing."""

from collections.abc import Callable
from functools import lru_cache
from types import CodeType
from typing import Any

from torch import nn

from .._core import warnings
from .._fuser import failures, torch_private
from .._fuser.chosen_parts import ChosenParts
from .._fuser.eager_parts import Key
from .._fuser.restore import saved_state
from . import watch
from .plan import Choice

Forward = Callable[..., Any]
NOT_MATCHED = "Dynamo's graphs do not have it in a form that can be fused"


class Compiled:
    """Copies of a model share it, and so are not traced again."""

    def __init__(self, forward: Forward, keys: frozenset[Key], precision: str) -> None:
        self.backend = ChosenParts(keys, precision)
        self.functions: set[CodeType] = set()
        self.failure: str | None = None  # of the last call, while it compiled

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return forward(module, *args, **kwargs)  # Dynamo would skip a Sequential's own

        # With other globals, Dynamo would import the forward's module, which may have no name.
        self._entry = watch.with_own_code(call, forward.__globals__)
        self.run = torch_private.compile_some_frames(
            self._entry, self.backend, self._is_wanted, self._note
        )

    def _note(self, error: Exception) -> None:
        self.failure = failures.describe(error)

    def _is_wanted(self, code: CodeType) -> bool:
        """Any other function runs eagerly, unless it can be inlined whole."""
        inner_capture = code.co_filename == watch.__file__
        return code is self._entry.__code__ or (code in self.functions and not inner_capture)


@lru_cache(maxsize=64)
def compiled(forward: Forward, keys: frozenset[Key], precision: str, training: bool) -> Compiled:
    return Compiled(forward, keys, precision)


class Capture:
    def __init__(self, choice: Choice, precision: str) -> None:
        self.keys, self.functions = frozenset(choice.keys), choice.functions
        self.precision = precision
        self.fused: set[Key] = set()  # empty until it has run
        self.given_up: str | None = None  # why it no longer runs
        self.on_giving_up: Callable[[], None] = lambda: None

    def _give_up(self, reason: str) -> None:
        self.given_up, self.fused = reason, set()
        if reason.startswith(failures.OURS):
            warnings.warn_of_plain(reason)
        self.on_giving_up()

    def __call__(self, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        # Dynamo's own code can fail halfway through, and then nearly always does the first time.
        undo = None if self.fused else saved_state(module, weights=False)
        before = torch_private.versions(args, kwargs)
        try:
            shared = compiled(forward, self.keys, self.precision, module.training)
            if undo is not None:
                shared.functions |= self.functions
            shared.failure = None
            result = shared.run(module, *args, **kwargs)
        except Exception as error:
            if before != torch_private.versions(args, kwargs):
                raise  # a second run would start from other inputs
            failure = failures.describe(error)
        else:
            self.fused = shared.backend.fused
            if shared.failure or not self.fused:
                self._give_up(shared.failure or NOT_MATCHED)
            return result
        if undo is not None:
            undo.close()
        result = forward(module, *args, **kwargs)  # if this raises too, the fault is the caller's
        self._give_up(failure)
        return result
