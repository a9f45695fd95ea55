"""out=, for operators that make their own results. A compiler can often drop the copy."""

from typing import Any

import torch

from rafter import _arrays
from rafter.ops._schema import as_dtype, as_tensor


def dtype_for(out: Any, dtype: Any) -> Any:
    """The dtype to ask of the operator."""
    if out is None:
        return dtype
    own = as_tensor("out", out).dtype
    _arrays.check_out_dtype(own, as_dtype(dtype))
    return own


def deliver(out: Any, result: torch.Tensor) -> Any:
    if out is None:
        return result
    target = as_tensor("out", out)
    _arrays.check_out_shape(target.shape, result.shape)
    if (target.dtype, target.device) != (result.dtype, result.device):
        raise ValueError(
            f"out is {target.dtype} on {target.device}; it must be {result.dtype} on "
            f"{result.device}"
        )
    target.copy_(result)
    return out
