"""Between an operator's arguments as Python has them, and the flat ones that a schema can hold.

A signature is a schema with two more types. An `Operand` is a tensor or a QuantizedTensor, and a
`Factor` a tensor or a number. Each keeps its place as a tensor, and the rest of it goes to the end.
"""

from __future__ import annotations

import numbers
import re
from collections.abc import Sequence
from typing import Any

import torch

from rafter import _arrays
from rafter._quantized import QuantizedTensor, from_parts

_PARAMETER = re.compile(r"(Operand|Factor|Tensor|ScalarType)(\??) (\w+)")
_OPERAND_REST = (
    "Tensor? {0}_scales=None, Tensor? {0}_global_scale=None, float {0}_global_number=1.0, "
    "str? {0}_format=None, str {0}_scale_layout='row_major'"
)
_FACTOR_REST = "float? {0}_number=None"


def as_tensor(name: str, array: Any) -> Any:
    if array is None or isinstance(array, torch.Tensor):
        return array
    return torch.as_tensor(_arrays.adopt(name, array))


def as_bytes(part: Any) -> Any:
    """Codes and scales travel as uint8: PyTorch's checks and compiler lack the narrow floats."""
    narrow = part is not None and part.dtype.itemsize == 1 and part.dtype != torch.uint8
    return part.view(torch.uint8) if narrow else part


def as_dtype(dtype: Any) -> Any:
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    return _arrays.dtype_in("torch", dtype)


class Signature:
    """Such as "(Operand x, Factor? scale=None) -> (Tensor out)". Results must have names."""

    def __init__(self, text: str) -> None:
        parameters, results = " ".join(text.split()).split(" -> ")
        self._kinds = {name: kind for kind, _, name in _PARAMETER.findall(parameters)}
        self._operands = [name for name, kind in self._kinds.items() if kind == "Operand"]
        self._factors = [name for name, kind in self._kinds.items() if kind == "Factor"]
        rest = [
            *map(_OPERAND_REST.format, self._operands),
            *map(_FACTOR_REST.format, self._factors),
        ]
        leading = re.sub("Operand|Factor", "Tensor", parameters[1:-1])
        self.schema = f"({', '.join([leading, *rest])}) -> {results}"
        parsed = torch._C.parse_schema("operator" + self.schema)
        self.names = [argument.name for argument in parsed.arguments]
        self.result_names = [result.name for result in parsed.returns]
        self._defaults = [argument.default_value for argument in parsed.arguments]

    def flatten(self, arguments: dict[str, Any]) -> dict[str, Any]:
        flat: dict[str, Any] = {}
        for name, value in arguments.items():
            kind = self._kinds.get(name)
            if kind is None:
                if name not in self.names:
                    raise TypeError(f"there is no argument {name!r}")
                flat[name] = value
            elif kind == "ScalarType":
                flat[name] = as_dtype(value)
            elif kind == "Factor" and isinstance(value, (float, numbers.Real)):
                flat[name + "_number"] = float(value)
            elif kind == "Operand" and isinstance(value, QuantizedTensor):
                flat.update(_flatten_quantized(name, value))
            else:
                flat[name] = as_tensor(name, value)
        return flat

    def completed(self, flat: Sequence[Any]) -> list[Any]:
        """The dispatcher drops the last arguments where they have their default values."""
        return [*flat, *self._defaults[len(flat) :]]

    def unflatten(self, flat: Sequence[Any]) -> dict[str, Any]:
        arguments = dict(zip(self.names, self.completed(flat), strict=True))
        for name in self._factors:
            number = arguments.pop(name + "_number")
            if number is not None:
                arguments[name] = number
        for name in self._operands:
            scales, global_scale, number, format, layout = (
                arguments.pop(name + part)
                for part in (
                    "_scales",
                    "_global_scale",
                    "_global_number",
                    "_format",
                    "_scale_layout",
                )
            )
            if format is not None and arguments[name] is not None:
                factor = number if global_scale is None else global_scale
                arguments[name] = from_parts(arguments[name], scales, factor, format, layout)
        return arguments


def _flatten_quantized(name: str, value: QuantizedTensor) -> dict[str, Any]:
    flat = {
        name: as_bytes(as_tensor("codes", value.codes)),
        name + "_scales": as_bytes(as_tensor("scales", value.scales)),
        name + "_format": value.format,
        name + "_scale_layout": value.scale_layout,
    }
    if isinstance(value.global_scale, float):
        flat[name + "_global_number"] = value.global_scale
    else:
        flat[name + "_global_scale"] = as_tensor("global_scale", value.global_scale)
    return flat
