"""Weights from safetensors checkpoints."""

from __future__ import annotations

import ctypes
import os
import sys
from typing import TYPE_CHECKING, Any, Literal

from rafter import _arrays, _native
from rafter._arrays import Array
from rafter._quantized import FORMATS, QuantizedTensor, ScaleLayout, check_names

if TYPE_CHECKING:
    from rafter._native import Memory

_SMALLEST_NORMAL = 2.0**-126
_FORMAT_NAMES = {traits.enumerator: name for name, traits in FORMATS.items()}


def _view(framework: str, owner: object, memory: Memory, dtype: str | None = None) -> Array:
    address, size, stored_dtype, shape = memory
    buffer: Any = (ctypes.c_char * size).from_address(address)
    buffer.owner = owner  # The files stay mapped until the last tensor in them is gone.
    return _arrays.from_buffer(framework, buffer, dtype or stored_dtype, shape)


def _plain(framework: str, owner: object, name: str, memory: Memory) -> Array:
    try:
        return _view(framework, owner, memory)
    except TypeError as error:
        if memory[2] != "bfloat16":
            raise TypeError(f"tensor {name}: {error}") from None
    # NumPy alone has no bfloat16, which is the upper half of a float32.
    wide = _view(framework, owner, memory, "uint16").astype("uint32")
    wide <<= 16
    return wide.view("float32")


def _quantized(
    framework: str, owner: object, enumerator: int, parts: tuple[Any, ...]
) -> QuantizedTensor:
    codes, scales, global_scale, input_scale = parts
    format = _FORMAT_NAMES[enumerator]
    scale_dtype = FORMATS[format].scale_dtype if framework == "torch" else "uint8"
    factor: Any = _view(framework, owner, global_scale) if global_scale else 1.0
    if global_scale and len(global_scale[3]) == 1 and len(codes[3]) > 2:
        factor = factor[None]  # In C, [G] always counts groups of rows.
    calibrated = _view(framework, owner, input_scale) if input_scale else None
    if calibrated is not None and not (calibrated >= _SMALLEST_NORMAL).all():
        calibrated = None  # Calibration never reached this layer; such a scale would erase x.
    return QuantizedTensor(
        _view(framework, owner, codes),
        _view(framework, owner, scales, scale_dtype),
        factor,
        format,
        input_scale=calibrated,
    )


def _native_layout(weight: QuantizedTensor) -> ScaleLayout:
    """Blackwell's tensor cores read tiled scales, and others would be tiled again in every call."""
    if getattr(weight.device, "type", "cpu") != "cuda":
        return "row_major"
    major, _ = sys.modules["torch"].cuda.get_device_capability(weight.device)
    return "tiled" if weight.format == "nvfp4" and major in (10, 12) else "row_major"


def load_weights(
    path: str | os.PathLike[str],
    *,
    device: Any = "cpu",
    framework: Literal["torch", "numpy"] | None = None,
    scale_layout: ScaleLayout | None = None,
) -> dict[str, Array | QuantizedTensor]:
    """Loads a safetensors file, an index of shards, or a model's folder.

    A weight stored in NVFP4 (ModelOpt, compressed-tensors) or MXFP4 (gpt-oss) becomes one
    QuantizedTensor under its unquantised name. Host tensors map the files without copying them,
    and writing to one never changes a file.

    Args:
        device: Where the tensors go. Any but "cpu" needs PyTorch.
        framework: The default is PyTorch if the program has imported it, and otherwise NumPy.
        scale_layout: Of the block scales. The default is "tiled" for NVFP4 on a Blackwell GPU, and
            otherwise "row_major", as the files have them.

    Raises:
        OSError: A file is missing or malformed; the message names it and the tensor.
    """
    on_host = str(device) == "cpu"
    chosen = framework or (_arrays.default_framework() if on_host else "torch")
    if chosen != "torch" and (chosen != "numpy" or not on_host):
        raise ValueError(f"framework is {framework!r}; it must be 'torch', or 'numpy' on the CPU")
    check_names("nvfp4", scale_layout or "row_major")
    os.stat(os.fspath(path))  # For FileNotFoundError and its kin.
    owner, entries = _native.open_checkpoint(os.fsencode(path))
    weights: dict[str, Array | QuantizedTensor] = {}
    for name, format, parts in entries:
        if format:
            weight = _quantized(chosen, owner, format, parts).to(device)
            weights[name] = weight.with_scale_layout(scale_layout or _native_layout(weight))
        elif parts[0]:
            weights[name] = _arrays.to_device(_plain(chosen, owner, name, parts[0]), device)
    return weights
