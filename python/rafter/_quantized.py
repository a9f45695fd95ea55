"""Tensors of 4-bit or 8-bit codes with their scales."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from rafter import _arrays, _native
from rafter._arrays import Array, DType
from rafter._dispatch import dispatched

Format: TypeAlias = Literal["nvfp4", "mxfp4", "fp8"]
ScaleLayout: TypeAlias = Literal["row_major", "tiled"]


class _FormatTraits(NamedTuple):
    enumerator: int
    block: int
    scale_dtype: str


FORMATS: dict[Format, _FormatTraits] = {
    "nvfp4": _FormatTraits(_native.NVFP4, _native.NVFP4_BLOCK, "float8_e4m3fn"),
    "mxfp4": _FormatTraits(_native.MXFP4, _native.MXFP4_BLOCK, "float8_e8m0fnu"),
    "fp8": _FormatTraits(_native.FP8, 128, "float32"),
}
_LAYOUTS: dict[ScaleLayout, int] = {
    "row_major": _native.SCALES_ROW_MAJOR,
    "tiled": _native.SCALES_TILED,
}
_TILE_ROWS, _TILE_BLOCKS = 128, 4


def check_names(format: Format, layout: ScaleLayout) -> None:
    if format not in FORMATS:
        raise ValueError(f"format is {format!r}; it must be 'nvfp4', 'mxfp4' or 'fp8'")
    if layout not in _LAYOUTS:
        raise ValueError(f"scale_layout is {layout!r}; it must be 'row_major' or 'tiled'")
    if format == "fp8" and layout == "tiled":
        raise ValueError("scale_layout is 'tiled'; for fp8 it must be 'row_major'")


def fp4_scales_shape(shape: Sequence[int], format: Format, layout: ScaleLayout) -> tuple[int, ...]:
    """Checks the description of a 4-bit tensor, and gives the shape of its block scales."""
    check_names(format, layout)
    traits = FORMATS[format]
    if not shape or shape[-1] % traits.block:
        raise ValueError(
            f"the tensor has shape {list(shape)}; for {format} its last dimension, K, must be a "
            f"multiple of {traits.block}"
        )
    if layout == "row_major":
        return (*shape[:-1], shape[-1] // traits.block)
    rows = shape[-2] if len(shape) > 1 else 1
    tiles = -(-rows // _TILE_ROWS) * -(-shape[-1] // (traits.block * _TILE_BLOCKS))
    return (*shape[:-2], tiles * _TILE_ROWS * _TILE_BLOCKS)


def _byte_array(name: str, array: object, typed: str) -> Array:
    adopted = _arrays.adopt(name, array)
    dtype = _arrays.dtype_name(adopted.dtype)
    if dtype not in ("uint8", typed):
        raise ValueError(f"{name} has dtype {dtype}; it must be {typed} or uint8")
    return adopted


def as_factor(name: str, factor: object, shape: Sequence[int]) -> Array | float:
    """A number, or FP32 [G] or [..., G] values that each cover N / G rows of a [..., N, K]."""
    if isinstance(factor, (float, numbers.Real)):
        return float(factor)
    array = _arrays.adopt(name, factor)
    if _arrays.dtype_name(array.dtype) in ("float16", "bfloat16", "float64"):
        array = _arrays.as_float32(array)
    stack = tuple(shape[:-2])
    if array.shape == stack and math.prod(stack) > 1:
        if stack == (shape[-2],):
            raise ValueError(
                f"{name} has shape {list(stack)}, which fits both the matrices and their rows; "
                f"make it [{stack[0]}, 1] for the first or [1, {stack[0]}] for the second"
            )
        return array[..., None]
    if math.prod(array.shape[:-1]) != 1 and array.shape[:-1] != stack:
        raise ValueError(
            f"{name} has shape {list(array.shape)}; for a tensor of shape {list(shape)} it must "
            f"be one value or [{', '.join([*map(str, stack), 'G'])}], where G divides the rows"
        )
    return array


def _fp4_parts(
    codes: Array, scales: Array, format: Format, scale_layout: ScaleLayout
) -> tuple[tuple[int, ...], Array, Array]:
    """The shape of the values, and the checked codes and scales."""
    codes = _byte_array("codes", codes, "float4_e2m1fn_x2")
    scales = _byte_array("scales", scales, FORMATS[format].scale_dtype)
    block_bytes = FORMATS[format].block // 2
    if scale_layout == "row_major" and codes.shape == (*scales.shape, block_bytes):
        codes = codes.reshape(*scales.shape[:-1], scales.shape[-1] * block_bytes)
    shape = (*codes.shape[:-1], 2 * codes.shape[-1]) if codes.ndim else ()
    expected = fp4_scales_shape(shape, format, scale_layout)
    if scale_layout == "tiled":
        if math.prod(scales.shape) != math.prod(expected):
            raise ValueError(
                f"scales has {math.prod(scales.shape)} bytes; tiled {format} scales of a "
                f"{list(shape)} tensor take {math.prod(expected)}"
            )
    elif scales.shape != expected:
        raise ValueError(
            f"scales has shape {list(scales.shape)}; row-major {format} scales of a "
            f"{list(shape)} tensor must be {list(expected)}"
        )
    return shape, codes, scales


def fp8_scales_shape(shape: Sequence[int], block_rows: int) -> tuple[int, ...]:
    rows = (-(-size // block_rows) for size in shape[-2:-1])
    return (*shape[:-2], *rows, -(-shape[-1] // FORMATS["fp8"].block))


def _fp8_scales(shape: tuple[int, ...], scales: Any, global_scale: Any) -> tuple[Array, Any]:
    """Checkpoints use one name for every kind of scale; those without blocks are global ones."""
    if not shape:
        raise ValueError("codes has no dimensions; it must be [..., N, K]")
    if scales is None:
        return None, global_scale
    if not isinstance(scales, numbers.Real):
        scales = _arrays.adopt("scales", scales)
        if _arrays.dtype_name(scales.dtype) != "float32" and "float" in str(scales.dtype):
            scales = _arrays.as_float32(scales)
        blocks = [fp8_scales_shape(shape, rows) for rows in (1, FORMATS["fp8"].block)]
        if scales.shape == (*shape[:-1], 1):
            scales = scales[..., 0] if len(shape) > 1 else scales
        elif scales.shape in blocks:
            return scales, global_scale
        elif scales.shape == (*shape[:-2], 1, 1):
            scales = scales[..., 0]
        elif math.prod(scales.shape) != 1 and scales.shape not in (shape[:-1], shape[:-2]):
            raise ValueError(
                f"scales has shape {list(scales.shape)}; for fp8 codes {list(shape)} it must be "
                f"one value, {[*shape[:-1], 1]}, {list(blocks[0])} or {list(blocks[1])}"
            )
    if not (isinstance(global_scale, numbers.Real) and global_scale == 1):
        raise ValueError("scales has no blocks, so it is the global scale; give only one of them")
    return None, scales


class QuantizedTensor:
    """A tensor [..., N, K] whose values are code * block scale * global scale.

    It shares the arrays that it is given.

    Args:
        codes: [..., N, K / 2], uint8 or float4_e2m1fn_x2, the even element in the low nibble.
            gpt-oss's [..., N, K / 32, 16] is taken too. For FP8, [..., N, K] in float8_e4m3fn.
        scales: uint8, or float8_e4m3fn for NVFP4 and float8_e8m0fnu for MXFP4. Row-major scales
            are [..., N, K / block]; tiled ones are contiguous, of any shape. For FP8, floats:
            one value, [..., N, 1], or one for each block of 1 x 128 or 128 x 128; or None.
        global_scale: A multiplier: a number, or a tensor of one value, of one for each matrix, or
            [G] or [..., G] with a value for each N / G rows.
        input_scale: The global scale that a checkpoint calibrated for this weight's activations,
            to pass to `quantize`. No operator applies it.
    """

    __slots__ = ("_format", "_input_scale", "_operand", "_scale_layout", "_shape")

    def __init__(
        self,
        codes: Array,
        scales: Array | float | None,
        global_scale: Array | float = 1.0,
        format: Format = "nvfp4",
        *,
        scale_layout: ScaleLayout = "row_major",
        input_scale: Array | float | None = None,
    ) -> None:
        check_names(format, scale_layout)
        if format == "fp8":
            codes = _byte_array("codes", codes, "float8_e4m3fn")
            shape = tuple(codes.shape)
            scales, global_scale = _fp8_scales(shape, scales, global_scale)
        else:
            shape, codes, scales = _fp4_parts(codes, scales, format, scale_layout)
        factor = as_factor("global_scale", global_scale, shape)
        self._hold(shape, codes, scales, factor, format, scale_layout)
        self._input_scale: Array | float | None = input_scale

    def _hold(
        self,
        shape: tuple[int, ...],
        codes: Array,
        scales: Array,
        global_scale: Array | float,
        format: Format,
        layout: ScaleLayout,
    ) -> QuantizedTensor:
        """Takes parts that are known to fit together."""
        self._shape, self._format, self._scale_layout = shape, format, layout
        enumerators = (FORMATS[format].enumerator, _LAYOUTS[layout])
        self._operand = (codes, scales, global_scale, *enumerators)
        self._input_scale = None
        return self

    @property
    def codes(self) -> Array:
        return self._operand[0]

    @property
    def scales(self) -> Array:
        """The block scales; None for FP8 that is scaled by tensor or by row."""
        return self._operand[1]

    @property
    def global_scale(self) -> Array | float:
        return self._operand[2]

    @property
    def input_scale(self) -> Array | float | None:
        return self._input_scale

    @property
    def format(self) -> Format:
        return self._format

    @property
    def scale_layout(self) -> ScaleLayout:
        return self._scale_layout

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values, in which the last dimension is K."""
        return self._shape

    @property
    def device(self) -> Any:
        return getattr(self.codes, "device", "cpu")

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor(shape={list(self.shape)}, format={self.format!r}, "
            f"scale_layout={self.scale_layout!r}, device='{self.device}')"
        )

    @dispatched
    def dequantize(
        self, dtype: DType | None = None, *, out: Array | None = None, backend: str | None = None
    ) -> Array:
        """The values in float32 (the default), float16 or bfloat16."""
        result = _arrays.output(self.codes, self.shape, dtype, "float32", out)
        _native.dequantize(self._operand, result, backend)
        return result if out is None else out

    def to(self, device: Any) -> QuantizedTensor:
        """This tensor on `device`, such as "cuda". Parts that are already there are shared."""
        if type(device).__name__ == "dtype":
            raise TypeError(f"device is {device}; for values in a dtype, call dequantize")

        def move(part: Any) -> Any:
            return _arrays.to_device(part, device) if hasattr(part, "__dlpack__") else part

        parts = (self.codes, self.scales, self.global_scale, self.input_scale)
        return self._rebuilt(*map(move, parts), layout=self.scale_layout)

    def with_scale_layout(
        self, scale_layout: ScaleLayout, *, backend: str | None = None
    ) -> QuantizedTensor:
        """The same codes with their block scales in `scale_layout`."""
        if scale_layout == self.scale_layout:
            return self
        scales = convert_scales(self, scale_layout, backend)
        return self._rebuilt(
            self.codes, scales, self.global_scale, self.input_scale, layout=scale_layout
        )

    def _rebuilt(self, *parts: Any, layout: ScaleLayout) -> QuantizedTensor:
        codes, scales, global_scale, input_scale = parts
        rebuilt = assemble(self.shape, codes, scales, global_scale, self.format, layout)
        rebuilt._input_scale = input_scale
        return rebuilt


def assemble(shape: tuple[int, ...], *parts: Any) -> QuantizedTensor:
    """Skips the constructor's checks, for parts that were made to fit."""
    return object.__new__(QuantizedTensor)._hold(shape, *parts)


def from_parts(
    codes: Array, scales: Array, global_scale: Array | float, format: Format, layout: ScaleLayout
) -> QuantizedTensor:
    """Likewise, with the shape taken from the codes."""
    *rows, columns = codes.shape
    shape = (*rows, columns if format == "fp8" else 2 * columns)
    return assemble(shape, codes, scales, global_scale, format, layout)


def allocate_scales(x: QuantizedTensor, scale_layout: ScaleLayout) -> Array:
    shape = fp4_scales_shape(x.shape, x.format, scale_layout)
    return _arrays.empty(x.scales, shape)


@dispatched
def convert_scales(x: QuantizedTensor, scale_layout: ScaleLayout, backend: str | None) -> Array:
    scales = allocate_scales(x, scale_layout)
    converted = assemble(x.shape, x.codes, scales, x.global_scale, x.format, scale_layout)
    _native.convert_scales(x._operand, converted._operand, backend)
    return scales


def operand_of(name: str, value: object) -> Any:
    """A dense or quantised operand, as the extension takes it."""
    return value._operand if isinstance(value, QuantizedTensor) else _arrays.adopt(name, value)
