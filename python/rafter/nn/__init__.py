"""PyTorch modules on Rafter's operators, and the call that quantises a model into them."""

from rafter.nn._experts import Experts, MoE
from rafter.nn._linear import QuantizedLinear
from rafter.nn._quantize import quantize_model
from rafter.nn._report import LayerReport, Report

__all__ = ["Experts", "LayerReport", "MoE", "QuantizedLinear", "Report", "quantize_model"]
