"""Linear layers with dense, FP8 or 4-bit weights."""

import re

from rafter import _arrays, _native
from rafter._arrays import Array, DType
from rafter._dispatch import dispatched
from rafter._quantize import Granularity, quantize
from rafter._quantized import QuantizedTensor, as_factor

# The C API calls the operands a and b. What follows tells the name "a" from the article.
_C_OPERAND = re.compile(r"\b[ab](?='s|\.\w| (?:has|is|at|to|starts|takes)\b)")


def _result_shape(x: tuple[int, ...], w: tuple[int, ...], grouped: bool) -> tuple[int, ...]:
    if not x or len(w) < 2 or x[-1] != w[-1]:
        raise ValueError(
            f"x has shape {list(x)} and w has shape {list(w)}; they must be [..., K] and "
            "[..., N, K]"
        )
    if grouped:
        if (len(x), len(w)) != (2, 3):
            raise ValueError(
                f"x has shape {list(x)} and w has shape {list(w)}; with group_ends they must be "
                "[M, K] and [groups, N, K]"
            )
        return (x[0], w[1])
    if len(w) == 2:
        return (*x[:-1], w[0])
    if len(x) > 2 and x[:-2] != w[:-2]:
        raise ValueError(
            f"x has shape {list(x)} and w has shape {list(w)}; before its last two dimensions x "
            f"must have {list(w[:-2])}, or none"
        )
    return (*w[:-2], *x[-2:-1], w[-2])


def allocate(
    x: Array | QuantizedTensor,
    w: Array | QuantizedTensor,
    group_ends: Array | None,
    out_dtype: DType | None,
    out: Array | None,
) -> Array:
    shape = _result_shape(tuple(x.shape), tuple(w.shape), group_ends is not None)
    like = x.codes if isinstance(x, QuantizedTensor) else x
    default_dtype = None
    if like.itemsize == 1:
        default_dtype = "bfloat16" if _arrays.is_torch(like) else "float32"
    return _arrays.output(like, shape, out_dtype, default_dtype, out)


@dispatched
def linear(
    x: Array | QuantizedTensor,
    w: Array | QuantizedTensor,
    *,
    bias: Array | None = None,
    scale: Array | float | None = None,
    group_ends: Array | None = None,
    out_dtype: DType | None = None,
    out: Array | None = None,
    backend: str | None = None,
) -> Array:
    """(x @ w.T) * scale + bias, accumulated in float32 from the operands' exact values.

    Args:
        x: [..., K] in float16 or bfloat16, or in NVFP4 or FP8 if w is too. For a w quantised to
            FP8, a 16-bit x is first quantised: in blocks of 1 x 128 if w has blocks, else by row.
        w: [N, K], or a stack [..., N, K] with a matrix for each matrix of x; quantised, or in
            the dtype of x. Dense operands may be transposed views.
        bias: [N], or [..., N] for a stack; float16, bfloat16 or float32.
        scale: A number, or a tensor shaped like a global scale of w: [N] scales each column.
        group_ends: int32 [groups], read on the device. Rows group_ends[g - 1] to
            group_ends[g] - 1 of x [M, K] take w[g]; rows past the last end are zero.
        out_dtype: float16, bfloat16 or float32. The default is the dtype of `out` or else of x;
            for a quantised or FP8 x it is bfloat16, or float32 with NumPy.
        backend: "cpu", "sm80", "sm90", "sm100" or "sm120". The default is the best for the
            tensors' device.
    """
    if isinstance(w, QuantizedTensor):
        weight = w._operand
    else:
        weight = w = _arrays.adopt("w", w)
    if isinstance(x, QuantizedTensor):
        operand = x._operand
    else:
        operand = x = _arrays.adopt("x", x)
    result = allocate(x, w, group_ends, out_dtype, out)
    if weight is not w and w.format == "fp8" and getattr(x, "itemsize", 1) > 1:
        granularity: Granularity = "row" if w.scales is None else "1x128"
        operand = quantize(x, "fp8", granularity=granularity, backend=backend)._operand
    if scale is not None:
        scale = as_factor("scale", scale, w.shape)
    try:
        _native.gemm(operand, weight, result, scale, bias, group_ends, backend)
    except (ValueError, NotImplementedError) as error:
        error.args = (_C_OPERAND.sub(lambda name: "x" if name[0] == "a" else "w", str(error)),)
        raise
    return result if out is None else out
