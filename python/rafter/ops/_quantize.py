"""torch.ops.rafter.quantize, dequantize and convert_scales."""

from inspect import unwrap
from typing import Any

import torch

from rafter import _arrays, _quantize, _quantized
from rafter._quantized import FORMATS, Format, QuantizedTensor, ScaleLayout, as_factor, from_parts
from rafter.ops._operator import Call, Operator, refuse_tracked
from rafter.ops._out import deliver, dtype_for
from rafter.ops._schema import as_bytes, as_tensor

_dequantize = unwrap(QuantizedTensor.dequantize)


def _allocate(call: Call) -> QuantizedTensor:
    if call.like is None:
        layout: ScaleLayout = call.scale_layout or "row_major"
        return _quantize.allocate(call.x, call.format, layout, call.granularity, call.global_scale)
    codes, scales, global_scale = (
        part.new_empty(part.shape) if torch.is_tensor(part) else part
        for part in call.like._operand[:3]
    )
    if call.global_scale is not None:
        global_scale = call.global_scale
    return from_parts(codes, scales, global_scale, call.format, call.like.scale_layout)


def _written_parts(call: Call, result: QuantizedTensor) -> tuple[Any, ...]:
    """Codes, block scales and global scale; empty where there is none, or it was given."""
    computed = _quantize.computes_global_scale(result, call.global_scale)
    parts = (
        as_bytes(result.codes),
        as_bytes(result.scales),
        result.global_scale if computed else None,
    )
    return tuple(call.x.new_empty(0, dtype=torch.uint8) if part is None else part for part in parts)


def _run(**arguments: Any) -> tuple[torch.Tensor, ...]:
    call = Call(**arguments)
    result = _allocate(call)
    _quantize.fill(call.x, result, call.global_scale, call.backend)
    return _written_parts(call, result)


# With `like`, the results have the shapes of its parts, whose values are not read.
QUANTIZE = Operator(
    "quantize",
    """(Tensor x, str format='nvfp4', Factor? global_scale=None, str? granularity=None,
    str? scale_layout=None, Operand? like=None, str? backend=None)
    -> (Tensor codes, Tensor scales, Tensor computed_global_scale)""",
    _run,
    lambda call: _written_parts(call, _allocate(call)),
)
DEQUANTIZE = Operator(
    "dequantize",
    "(Operand x, ScalarType? dtype=None, str? backend=None) -> (Tensor out)",
    lambda x, dtype, backend: _dequantize(x, dtype, backend=backend),
    lambda call: _arrays.output(call.x.codes, call.x.shape, call.dtype, "float32", None),
)
CONVERT_SCALES = Operator(
    "convert_scales",
    "(Operand x, str scale_layout, str? backend=None) -> (Tensor scales)",
    unwrap(_quantized.convert_scales),
    lambda call: _quantized.allocate_scales(call.x, call.scale_layout),
)


def quantize(
    x: Any,
    format: Format = "nvfp4",
    *,
    global_scale: Any = None,
    granularity: _quantize.Granularity | None = None,
    scale_layout: ScaleLayout | None = None,
    out: QuantizedTensor | None = None,
    backend: str | None = None,
) -> QuantizedTensor:
    x = as_tensor("x", x)
    _quantize.check(x, format, global_scale, granularity, scale_layout, out)
    # A parameter is simply frozen, but freezing an activation would cut off the layers before it.
    if x.requires_grad and x.is_leaf:
        x = x.detach()
    if out is not None:
        refuse_tracked("quantize", out, x)
    elif global_scale is not None:
        global_scale = as_factor("global_scale", global_scale, x.shape)
    codes, scales, computed = QUANTIZE(
        x=x,
        format=format,
        global_scale=global_scale,
        granularity=granularity,
        scale_layout=scale_layout,
        like=out,
        backend=backend,
    )
    if out is not None:
        for target, part in zip(out._operand[:3], (codes, scales, computed), strict=True):
            if torch.is_tensor(target) and target.shape == part.shape:
                as_bytes(target).copy_(part)
        return out
    if format == "fp8":
        codes = codes.view(torch.float8_e4m3fn)
        scales = scales if granularity in _quantize.BLOCK_ROWS else None
    else:
        scales = scales.view(getattr(torch, FORMATS[format].scale_dtype))
    if global_scale is None:
        global_scale = computed if _quantize.has_own_global_scale(format, scales) else 1.0
    return from_parts(codes, scales, global_scale, format, scale_layout or "row_major")


def dequantize(
    x: QuantizedTensor, dtype: Any = None, *, out: Any = None, backend: str | None = None
) -> Any:
    if out is not None:
        refuse_tracked("dequantize", out, x)
    return deliver(out, DEQUANTIZE(x=x, dtype=dtype_for(out, dtype), backend=backend))


def convert_scales(x: QuantizedTensor, scale_layout: ScaleLayout, backend: str | None) -> Any:
    scales = CONVERT_SCALES(x=x, scale_layout=scale_layout, backend=backend)
    return scales.view(as_tensor("scales", x.scales).dtype)
