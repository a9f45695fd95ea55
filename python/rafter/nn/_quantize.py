"""Quantises a model in place."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from rafter._quantize import quantize
from rafter._quantized import Format, QuantizedTensor, check_names
from rafter.nn import _layers
from rafter.nn._report import LayerReport, Report
from rafter.nn._selection import select

# Marks a saved transformers model as one for rafter.transformers to load.
SAVED_CONFIG: dict[str, Any] = {"quant_method": "rafter", "version": 1}


def _check_weights(name: str, module: torch.nn.Module) -> None:
    for matrices in _layers.matrices_of(module):
        if matrices.is_meta:
            raise ValueError(f"{name} has no weights in memory; load it without offloading")
        if matrices.dtype not in (torch.bfloat16, torch.float16):
            raise ValueError(
                f"{name} has dtype {matrices.dtype}, and quantised layers compute in 16 bits; "
                "call model.bfloat16() or model.half() first"
            )
        if not all(map(math.isfinite, matrices.aminmax())):
            raise ValueError(f"{name} has a weight that is NaN or infinite")


def _relative_error(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> float:
    """Over pairs of (approximate, exact) values. It overwrites the approximate ones."""
    error = size = 0.0
    for approximate, exact in pairs:
        error += float(torch.linalg.vector_norm(approximate.sub_(exact))) ** 2
        size += float(torch.linalg.vector_norm(exact, dtype=torch.float32)) ** 2
    return math.sqrt(error / size) if size else math.inf if error else 0.0


def stored_bytes(weight: torch.Tensor | QuantizedTensor) -> int:
    if isinstance(weight, torch.Tensor):
        return weight.nbytes
    parts = (weight.codes, weight.scales, weight.global_scale)
    return sum(getattr(part, "nbytes", 0) for part in parts)


def _quantized(module: torch.nn.Module, format: Format) -> tuple[torch.nn.Module, list[Any]]:
    weights: list[Any] = [quantize(matrices, format) for matrices in _layers.matrices_of(module)]
    return _layers.stand_in(module, weights, _layers.biases_of(module)), weights


def _install(model: torch.nn.Module, names: list[str], module: torch.nn.Module) -> None:
    for name in names:
        _layers.replace(model, name, module)


def _output(model: torch.nn.Module, probe: Callable[[Any], torch.Tensor]) -> torch.Tensor:
    result = probe(model)
    if not torch.is_tensor(result):
        raise TypeError(
            f"probe returned {type(result).__name__}; it must return a tensor, such as the logits"
        )
    return result.to(torch.float32, copy=True)


def _output_errors(
    model: torch.nn.Module,
    layers: list[list[str]],
    format: Format,
    probe: Callable[[Any], torch.Tensor],
) -> dict[str, float]:
    """Quantises one layer at a time, and leaves the model as it was."""
    modes = {module: module.training for module in model.modules()}
    errors = {}
    model.eval()  # Dropout would drown what is being measured.
    try:
        exact = _output(model, probe)
        for names in layers:
            original = model.get_submodule(names[0])
            _install(model, names, _quantized(original, format)[0])
            try:
                errors[names[0]] = _relative_error([(_output(model, probe), exact)])
            finally:
                _install(model, names, original)
    finally:
        for module, training in modes.items():
            module.training = training
    return errors


def _quantize_layer(
    model: torch.nn.Module, names: list[str], format: Format, output_error: float | None
) -> LayerReport:
    original = model.get_submodule(names[0])
    module, weights = _quantized(original, format)
    exact = _layers.matrices_of(original)
    report = LayerReport(
        name=names[0],
        bytes_before=sum(matrices.nbytes for matrices in exact),
        bytes_after=sum(map(stored_bytes, weights)),
        weight_error=_relative_error(zip((w.dequantize() for w in weights), exact, strict=True)),
        output_error=output_error,
    )
    _install(model, names, module)
    return report


def quantize_model(
    model: torch.nn.Module,
    format: Format = "nvfp4",
    *,
    skip: str | Iterable[str] = (),
    routers: bool = False,
    head: bool = False,
    probe: Callable[[Any], torch.Tensor] | None = None,
) -> Report:
    """Replaces a 16-bit model's linear layers and experts with quantised ones, one at a time.

    Every check comes first, so a refused model is unchanged.

    Args:
        format: "nvfp4", "mxfp4", or "fp8" with a scale for each row.
        skip: Names or globs, such as "*.down_proj", of modules to leave with all that they hold.
        routers: Also quantises those routers that are linear layers.
        head: Also quantises the output head, unless it shares the embedding's weight.
        probe: Runs the model that it is given on sample input, and returns a tensor. It is called
            once for each layer, to measure how far that layer alone moves the result.
    """
    check_names(format, "row_major")
    patterns = [skip] if isinstance(skip, str) else list(skip)
    layers, skipped = select(model, format, patterns, routers, head)
    with torch.no_grad():
        for names in layers:
            _check_weights(names[0], model.get_submodule(names[0]))
        errors = _output_errors(model, layers, format, probe) if probe else {}
        reports = [_quantize_layer(model, names, format, errors.get(names[0])) for names in layers]
    if reports and hasattr(model, "save_pretrained") and hasattr(model, "config"):
        config: Any = model.config
        config.quantization_config = dict(SAVED_CONFIG)
    reports.sort(key=lambda layer: -layer.sensitivity)
    return Report(format=format, layers=tuple(reports), skipped=skipped)
