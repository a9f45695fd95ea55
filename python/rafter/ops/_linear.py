"""torch.ops.rafter.linear."""

from inspect import unwrap
from typing import Any

from rafter import _linear
from rafter.ops._operator import Operator, refuse_tracked
from rafter.ops._out import deliver, dtype_for

LINEAR = Operator(
    "linear",
    """(Operand x, Operand w, Tensor? bias=None, Factor? scale=None, Tensor? group_ends=None,
    ScalarType? out_dtype=None, str? backend=None) -> (Tensor out)""",
    unwrap(_linear.linear),
    lambda call: _linear.allocate(call.x, call.w, call.group_ends, call.out_dtype, None),
)


def linear(x: Any, w: Any, *, out_dtype: Any = None, out: Any = None, **options: Any) -> Any:
    if out is not None:
        refuse_tracked("linear", out, x, w, *options.values())
    return deliver(out, LINEAR(x=x, w=w, out_dtype=dtype_for(out, out_dtype), **options))
