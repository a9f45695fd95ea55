"""torch.ops.rafter.linear_backward, and the formula that gives linear its gradient."""

import math
from typing import Any

import torch

from rafter import _native
from rafter._quantized import as_factor, operand_of
from rafter.ops._linear import LINEAR
from rafter.ops._operator import Call, Needed, Operator


def is_trainable(weight: Any) -> bool:
    return isinstance(weight, torch.Tensor) and weight.dtype.itemsize > 1


def empty_gradient(tensor: torch.Tensor, *, keep_layout: bool) -> torch.Tensor:
    """A transposed weight's is transposed too, or autograd would copy it into the parameter's."""
    if keep_layout and tensor.stride(-1) != 1:
        return tensor.new_empty(tensor.mT.shape).mT
    return tensor.new_empty(tensor.shape)


def _allocate(call: Call) -> tuple[torch.Tensor, ...]:
    """The bias gets a float32 row for each matrix of w, and x a matrix for each of d_out."""
    d_out, shape = call.d_out, call.w.shape
    return (
        d_out.new_empty((*d_out.shape[:-1], shape[-1]) if call.of_x else 0, dtype=call.x_dtype),
        d_out.new_empty(0) if call.x is None else empty_gradient(call.w, keep_layout=True),
        d_out.new_empty(shape[:-1] if call.of_bias else 0, dtype=torch.float32),
    )


def _run(**arguments: Any) -> tuple[torch.Tensor, ...]:
    call = Call(**arguments)
    d_x, d_w, d_bias = _allocate(call)
    *stack, n, k = call.w.shape
    matrices = [math.prod(stack)] if stack else []
    if stack and call.group_ends is None:
        tokens = [*matrices, call.d_out.shape[-2]]
    else:
        tokens = [math.prod(call.d_out.shape[:-1])]
    if call.x is None:  # Only its shape counts.
        x = d_x.new_empty(()).expand(*tokens, k)
    else:
        x = call.x if call.x.ndim == 2 else call.x.reshape(*tokens, k)
    _native.gemm_backward(
        x,
        operand_of("w", call.w),
        None if call.scale is None else as_factor("scale", call.scale, call.w.shape),
        call.group_ends,
        call.d_out.reshape(*tokens, n),
        d_x.view(*tokens, k) if call.of_x else None,
        None if call.x is None else d_w.view(*matrices, n, k),
        d_bias.view(*matrices, n) if call.of_bias else None,
        call.backend,
    )
    return d_x, d_w, d_bias


# It gives the gradient of w if it is given x.
_BACKWARD = Operator(
    "linear_backward",
    """(Tensor d_out, Tensor? x, Operand w, ScalarType x_dtype, bool of_x, bool of_bias,
    Factor? scale=None, Tensor? group_ends=None, str? backend=None)
    -> (Tensor d_x, Tensor d_w, Tensor d_bias)""",
    _run,
    _allocate,
)


@LINEAR.gradient(unused=lambda needed: ["bias"] if "w" in needed else ["bias", "x"])
def _gradient(call: Call, needed: Needed, d_out: torch.Tensor) -> dict[str, torch.Tensor | None]:
    wanted = {name for name, (_, dtype) in needed.items() if dtype.itemsize > 1}
    x = call.x if "w" in wanted else None
    if call.group_ends is None and d_out.ndim < len(call.w.shape):  # A vector met a stack.
        d_out, x = d_out.unsqueeze(-2), None if x is None else x.unsqueeze(0)
    gradients = _BACKWARD(
        d_out=d_out,
        x=x,
        w=call.w,
        x_dtype=needed["x"][1] if "x" in wanted else torch.bfloat16,
        of_x="x" in wanted,
        of_bias="bias" in wanted,
        scale=call.scale,
        group_ends=call.group_ends,
        backend=call.backend,
    )
    return {
        name: _summed_to(gradient, *needed[name])
        for name, gradient in zip(("x", "w", "bias"), gradients, strict=True)
        if name in wanted
    }


def _summed_to(gradient: torch.Tensor, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    """Adds up the gradients of what served every matrix of a stack."""
    if gradient.ndim < len(shape):
        gradient = gradient.view(*shape[: len(shape) - gradient.ndim], *gradient.shape)
    return gradient.sum_to_size(shape).to(dtype)
