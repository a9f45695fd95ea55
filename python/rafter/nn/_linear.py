"""A linear layer whose weight stays quantised."""

from collections.abc import Callable
from typing import Any, Self

import torch

from rafter._linear import linear
from rafter._quantize import has_own_global_scale
from rafter._quantized import QuantizedTensor, from_parts
from rafter.nn._precision import in_16_bits


def as_parameter(tensor: torch.Tensor | None) -> torch.nn.Parameter | None:
    if tensor is None or isinstance(tensor, torch.nn.Parameter):
        return tensor
    return torch.nn.Parameter(tensor)


class QuantizedLinear(torch.nn.Linear):
    """x @ weight.T + bias for a frozen, quantised weight [out_features, in_features].

    The weight's parts are buffers with the names that ModelOpt gives them: the codes in `weight`,
    the block scales in `weight_scale` and the global scale in `weight_scale_2`, or in
    `weight_scale` if there are no blocks. They follow the module to another device, but never to
    another dtype. It is a torch.nn.Linear so that adapters such as LoRA find it.
    """

    weight_scale: torch.Tensor | None
    weight_scale_2: torch.Tensor | None

    def __init__(self, weight: QuantizedTensor, bias: torch.Tensor | None = None) -> None:
        if not isinstance(weight, QuantizedTensor) or not torch.is_tensor(weight.codes):
            raise TypeError(
                f"weight has type {type(weight).__name__}; it must be a QuantizedTensor of PyTorch "
                "tensors, such as rafter.quantize(layer.weight)"
            )
        torch.nn.Module.__init__(self)  # Linear's own would allocate a dense weight.
        self.out_features, self.in_features = weight.shape[-2:]
        self.format, self.scale_layout = weight.format, weight.scale_layout
        factor: Any = weight.global_scale
        if isinstance(factor, float):
            needed = factor != 1 or has_own_global_scale(weight.format, weight.scales)
            factor = weight.codes.new_full((), factor, dtype=torch.float32) if needed else None
        self._has_blocks = weight.scales is not None
        self.register_buffer("weight", weight.codes)
        self.register_buffer("weight_scale", weight.scales if self._has_blocks else factor)
        self.register_buffer("weight_scale_2", factor if self._has_blocks else None)
        self.register_parameter("bias", as_parameter(bias))

    @property
    def quantized_weight(self) -> QuantizedTensor:
        """A view of the buffers."""
        parts = self._buffers
        scales, factor = parts["weight_scale"], parts["weight_scale_2"]
        if not self._has_blocks:
            scales, factor = None, scales
        return from_parts(
            parts["weight"],
            scales,
            1.0 if factor is None else factor,
            self.format,
            self.scale_layout,
        )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = linear(in_16_bits(input), self.quantized_weight, bias=self.bias)
        return result

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Shows `fn` the buffers as integers, which `half` and `to(dtype)` leave alone."""
        parts: dict[str, Any] = self._buffers
        dtypes = {name: part.dtype for name, part in parts.items() if part is not None}
        for name, dtype in dtypes.items():
            parts[name] = parts[name].view(torch.uint8 if dtype.itemsize == 1 else torch.int32)
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            for name, dtype in dtypes.items():
                parts[name] = parts[name].view(dtype)
        return self
