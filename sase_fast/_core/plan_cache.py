"""A bounded cache of plans, by the signature of their tensors."""

from collections.abc import Hashable
from typing import Any, TypeVar

Value = TypeVar("Value")


class PlanCache(dict[Hashable, Any]):
    """Starts afresh when it is full. A plan compiles and measures nothing, and is soon made."""

    MOST = 2048

    def keep(self, key: Hashable, value: Value) -> Value:
        if len(self) >= self.MOST:
            self.clear()
        self[key] = value
        return value


# For every operation, forward and backward. It holds no tensor and no layer. Named tuples compare
# as tuples, so keys of different kinds need a label.
PLANS = PlanCache()
