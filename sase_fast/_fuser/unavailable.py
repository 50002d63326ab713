"""What stands in for the compile backends on a torch that lacks a private name that they use."""

from typing import Any, NoReturn

from torch import fx

from .._core.warnings import warn_of_plain


def _reason(error: Exception) -> str:
    return f"its compile backends do not support this torch ({error}); upgrade sase-fast"


def run_unfused(error: Exception, module: fx.GraphModule, inputs: Any, **_: Any) -> Any:
    warn_of_plain(_reason(error))
    return module.forward


def fail(error: Exception, *_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(f"sase-fast cannot look into a model, as {_reason(error)}") from error
