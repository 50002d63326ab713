"""A bounded cache of plans, by the signature of their tensors."""

from collections import deque
from collections.abc import Hashable
from typing import Any, TypeVar

Value = TypeVar("Value")


class PlanCache(dict[Hashable, Any]):
    """First in, first out. A plan compiles and measures nothing, and is soon made again.

    A full cache frees one plan for each that it takes. Were it to empty and refill, Python would
    see its objects pile up, and stop for a full garbage collection every few thousand new sizes.
    """

    MOST = 2048

    def __init__(self) -> None:
        self._oldest_first: deque[Hashable] = deque()

    def keep(self, key: Hashable, value: Value) -> Value:
        self[key] = value
        self._oldest_first.append(key)
        if len(self._oldest_first) > self.MOST:
            self.pop(self._oldest_first.popleft(), None)  # two threads may have kept one key
        return value

    def clear(self) -> None:
        self._oldest_first.clear()
        super().clear()


# For every operation, forward and backward. It holds no tensor and no layer. Named tuples compare
# as tuples, so keys of different kinds need a label.
PLANS = PlanCache()
