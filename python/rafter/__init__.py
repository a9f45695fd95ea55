"""Tensor-core operators for NVIDIA GPUs, on PyTorch tensors or NumPy arrays."""

import importlib
import sys
from types import ModuleType

from rafter._attention import attention
from rafter._checkpoint import load_weights
from rafter._linear import linear
from rafter._moe import experts, moe, route
from rafter._native import VERSION
from rafter._quantize import quantize
from rafter._quantized import QuantizedTensor

__all__ = [
    "QuantizedTensor",
    "attention",
    "experts",
    "linear",
    "load_weights",
    "moe",
    "quantize",
    "route",
]
__version__: str = VERSION

if sys.modules.get("torch"):
    importlib.import_module("rafter.ops")


def __getattr__(name: str) -> ModuleType:
    """These import PyTorch, so they wait for their first use."""
    if name not in ("compat", "nn"):
        raise AttributeError(f"module 'rafter' has no attribute {name!r}")
    return importlib.import_module(f"rafter.{name}")
