"""Chooses between a call's two paths: straight to the library, or through torch.ops.rafter.

PyTorch's dispatcher costs more than all the rest of a call, so it is used only where PyTorch has
to see the operator: to record a gradient, or to trace it.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from rafter._native import is_observed

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Composite:
    """An argument whose tensors are in the tuple `_operand`."""

    __slots__ = ("_operand",)
    _operand: tuple[Any, ...]


def dispatched(function: _Function) -> _Function:
    """Sends the calls that PyTorch must see to the function of the same name in rafter.ops."""
    name = function.__name__

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is None or not (
            torch.compiler.is_dynamo_compiling() or is_observed(args, kwargs, Composite)
        ):
            return function(*args, **kwargs)
        from rafter import ops

        return getattr(ops, name)(*args, **kwargs)

    return cast(_Function, call)
