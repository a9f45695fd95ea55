"""Chooses a call's path: through torch.ops.rafter, the extension's shortcut, or its function.

PyTorch's dispatcher costs more than all the rest of a call, so it is used only where PyTorch has
to see the operator: to record a gradient, or to trace it.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from rafter import _native
from rafter._native import is_observed

_Function = TypeVar("_Function", bound=Callable[..., Any])


def dispatched(function: _Function) -> _Function:
    """Sends the calls that PyTorch must see to the function of the same name in rafter.ops."""
    name, code = function.__name__, function.__code__
    positional_names = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(positional_names[::-1], (function.__defaults__ or ())[::-1], strict=False))
    shortcut = _native.shortcut(name, positional_names, defaults | (function.__kwdefaults__ or {}))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None:
            traced = torch.compiler.is_dynamo_compiling()
            if not traced and shortcut and (result := shortcut(args, kwargs)) is not None:
                return result
            if traced or is_observed(args, kwargs):
                from rafter import ops

                return getattr(ops, name)(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(_Function, call)
