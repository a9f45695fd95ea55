"""From floats to a QuantizedTensor."""

from typing import Literal, TypeAlias, get_args

from rafter import _arrays, _native
from rafter._arrays import Array
from rafter._dispatch import dispatched
from rafter._quantized import (
    FORMATS,
    Format,
    QuantizedTensor,
    ScaleLayout,
    as_factor,
    assemble,
    check_names,
    fp4_scales_shape,
    fp8_scales_shape,
)

Granularity: TypeAlias = Literal["tensor", "row", "1x128", "128x128"]

BLOCK_ROWS = {"1x128": 1, "128x128": 128}


def _global_scale_shape(shape: tuple[int, ...], by_row: bool) -> tuple[int, ...]:
    if by_row:
        return shape[:-1]
    return (*shape[:-2], 1) if len(shape) > 2 else ()


def has_own_global_scale(format: Format, scales: Array | None) -> bool:
    """In the other forms, the block scales alone cover the values' range."""
    return format == "nvfp4" or scales is None


def computes_global_scale(out: QuantizedTensor, given: Array | float | None) -> bool:
    return given is None and has_own_global_scale(out.format, out.scales)


def allocate(
    x: Array,
    format: Format,
    layout: ScaleLayout,
    granularity: Granularity | None,
    global_scale: Array | float | None,
) -> QuantizedTensor:
    shape, typed = tuple(x.shape), _arrays.is_torch(x)
    if format == "fp8":
        codes = _arrays.empty(x, shape, "float8_e4m3fn" if typed else "uint8")
        rows = BLOCK_ROWS.get(granularity or "row")
        scales = _arrays.empty(x, fp8_scales_shape(shape, rows), "float32") if rows else None
    else:
        scales_shape = fp4_scales_shape(shape, format, layout)
        codes = _arrays.empty(x, (*shape[:-1], shape[-1] // 2), "uint8")
        scales = _arrays.empty(x, scales_shape, FORMATS[format].scale_dtype if typed else "uint8")
    if global_scale is not None:
        factor = as_factor("global_scale", global_scale, shape)
    elif has_own_global_scale(format, scales):
        by_row = format == "fp8" and granularity != "tensor"
        factor = _arrays.empty(x, _global_scale_shape(shape, by_row), "float32")
    else:
        factor = 1.0
    return assemble(shape, codes, scales, factor, format, layout)


def _check_granularity(granularity: object, format: Format, decided: bool) -> None:
    if granularity not in get_args(Granularity):
        raise ValueError(
            f"granularity is {granularity!r}; it must be one of {get_args(Granularity)}"
        )
    if format != "fp8" or decided:
        raise ValueError(
            f"granularity is {granularity!r}; it is for fp8, and only where neither global_scale "
            "nor out decides it"
        )


def _check_reusable(
    out: object, x: Array, format: Format, layout: ScaleLayout | None, global_scale: object
) -> None:
    if not isinstance(out, QuantizedTensor):
        raise TypeError(f"out has type {type(out).__name__}; it must be a QuantizedTensor")
    if (out.shape, out.format) != (x.shape, format) or layout not in (None, out.scale_layout):
        raise ValueError(
            f"out is {out}; it must have shape {list(x.shape)}, format {format!r} and "
            f"scale_layout {layout or out.scale_layout!r}"
        )
    if global_scale is None:
        if has_own_global_scale(format, out.scales) and isinstance(out.global_scale, float):
            raise ValueError(
                "out.global_scale is a number, which cannot be overwritten; make it a tensor, or "
                "keep it with global_scale=out.global_scale"
            )
    elif global_scale is not out.global_scale and not (
        isinstance(out.global_scale, float) and global_scale == out.global_scale
    ):
        raise ValueError("global_scale is not that of out; pass out.global_scale, or None")


def check(
    x: Array,
    format: Format,
    global_scale: Array | float | None,
    granularity: Granularity | None,
    layout: ScaleLayout | None,
    out: QuantizedTensor | None,
) -> None:
    check_names(format, layout or "row_major")
    if not x.ndim:
        raise ValueError("x has no dimensions; it must be [..., N, K]")
    if isinstance(global_scale, (float, int)) and global_scale == 0:
        raise ValueError("global_scale is 0, which would erase x; pass None to compute one")
    if granularity is not None:
        _check_granularity(granularity, format, global_scale is not None or out is not None)
    if out is not None:
        _check_reusable(out, x, format, layout, global_scale)


def fill(
    x: Array, out: QuantizedTensor, global_scale: Array | float | None, backend: str | None
) -> None:
    _native.quantize(x, out._operand, backend, computes_global_scale(out, global_scale))


@dispatched
def quantize(
    x: Array,
    format: Format = "nvfp4",
    *,
    global_scale: Array | float | None = None,
    granularity: Granularity | None = None,
    scale_layout: ScaleLayout | None = None,
    out: QuantizedTensor | None = None,
    backend: str | None = None,
) -> QuantizedTensor:
    """Quantises x [..., N, K] (float32, float16 or bfloat16) along K, on its own device.

    Args:
        format: "nvfp4", "mxfp4" or "fp8" (E4M3).
        global_scale: Fixes the global scale; values beyond its range saturate. By default each
            NVFP4 matrix gets its largest finite magnitude / 2688, without synchronising.
        granularity: What shares an FP8 scale: a "row" (the default), a matrix ("tensor"), or
            DeepSeek's blocks, "128x128" for weights and "1x128" for activations.
        scale_layout: "row_major" (the default), or for the 4-bit formats "tiled".
        out: A QuantizedTensor to overwrite.
    """
    x = _arrays.adopt("x", x)
    check(x, format, global_scale, granularity, scale_layout, out)
    if out is None:
        out = allocate(x, format, scale_layout or "row_major", granularity, global_scale)
    fill(x, out, global_scale, backend)
    return out
