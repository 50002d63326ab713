"""One module's forward under Dynamo, and the way back to eager if that fails or gains nothing."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import lru_cache
from types import CodeType
from typing import Any

from torch import nn

from .._core import warnings
from .._core.arguments import all_within
from .._fuser import failures, torch_private
from .._fuser.chosen_parts import ChosenParts
from .._fuser.eager_parts import Key
from .._fuser.restore import saved_state
from . import watch
from .plan import Choice

Forward = Callable[..., Any]
NOT_MATCHED = "the kernels do not take its dtype, activation or layers, or a graph break cuts it"
PATIENCE = 3  # calls that find nothing, as those may have taken another branch


class Compiled:
    """Copies of a model share it, and so are not traced again."""

    def __init__(self, forward: Forward, keys: frozenset[Key], precision: str) -> None:
        self.backend = ChosenParts(keys, precision)
        self.functions: set[CodeType] = set()
        self.failure: str | None = None  # of the last call, while it compiled
        self.caller = threading.local()  # its `before_compiling` runs while nothing has run yet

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
        if code is self._entry.__code__:
            self.caller.before_compiling()
            return True
        inner_capture = code.co_filename == watch.__file__
        return (code in self.functions and not inner_capture) or torch_private.resumes(code)


@lru_cache(maxsize=64)
def compiled(forward: Forward, keys: frozenset[Key], precision: str, training: bool) -> Compiled:
    return Compiled(forward, keys, precision)


class _Arguments:
    """A call can be run again only if it has neither changed nor consumed them."""

    def __init__(self, *given: Any) -> None:
        self._given = given
        self._before = self._now()

    def _now(self) -> list[tuple[Any, int | None]]:
        return [(value, torch_private.version(value)) for value in all_within(self._given)]

    def are_as_they_were(self) -> bool:
        states = [
            [(id(value), version) for value, version in s] for s in (self._before, self._now())
        ]
        return states[0] == states[1] and not any(isinstance(v, Iterator) for v, _ in self._before)


class Capture:
    def __init__(self, choice: Choice, precision: str) -> None:
        self.keys, self.functions = frozenset(choice.keys), choice.functions
        self.precision = precision
        self.calls = 0  # that have returned
        self.fused: set[Key] = set()
        self.given_up: str | None = None  # why it no longer runs
        self.on_giving_up: Callable[[], None] = lambda: None

    def _give_up(self, reason: str) -> None:
        self.given_up, self.fused = reason, set()
        if reason.startswith(failures.OURS):
            warnings.warn_of_plain(reason)
        self.on_giving_up()

    def __call__(self, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        """Dynamo's new code can fail halfway through. Only a call that can be undone runs again."""
        saved: tuple[ExitStack, _Arguments] | None = None

        def save_state() -> None:
            nonlocal saved
            saved = saved or (saved_state(module, weights=False), _Arguments(args, kwargs))

        if not self.calls:
            save_state()
        try:
            shared = compiled(forward, self.keys, self.precision, module.training)
            if not self.calls:
                shared.functions |= self.functions
            shared.failure, shared.caller.before_compiling = None, save_state
            try:
                result = shared.run(module, *args, **kwargs)
            finally:
                shared.caller.before_compiling = None  # or it would keep the module alive
        except Exception as error:
            if saved is None:
                raise
            undo, given = saved
            if not given.are_as_they_were():
                raise
            failure = failures.describe(error)
        else:
            self.calls, self.fused = self.calls + 1, shared.backend.fused
            if shared.failure or (not self.fused and self.calls >= PATIENCE):
                self._give_up(shared.failure or NOT_MATCHED)
            return result
        undo.close()
        result = forward(module, *args, **kwargs)  # if this raises too, the fault is the caller's
        self._give_up(failure)
        return result
