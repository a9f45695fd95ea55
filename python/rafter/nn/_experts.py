"""A layer's experts, and the whole mixture with its router."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

from rafter._linear import linear
from rafter._moe import Activation, experts, moe
from rafter._quantized import QuantizedTensor
from rafter.nn._linear import QuantizedLinear, as_parameter
from rafter.nn._precision import in_16_bits

Matrices: TypeAlias = torch.Tensor | QuantizedTensor
Gate: TypeAlias = Callable[[torch.Tensor], torch.Tensor]


class ExpertWeights(NamedTuple):
    """The arguments of rafter.experts that stay the same from call to call."""

    gate_up: Matrices
    down: Matrices
    activation: Activation | Gate
    gate_up_bias: torch.Tensor | None
    down_bias: torch.Tensor | None
    interleaved: bool


def _for(x: torch.Tensor, matrices: Matrices) -> Matrices:
    """Under autocast, dense weights may be wider than the activations."""
    if isinstance(matrices, torch.Tensor) and matrices.dtype == torch.float32:
        return matrices.to(x.dtype)
    return matrices


def run_experts(
    layer: ExpertWeights, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    narrow = in_16_bits(x)
    gate_up, down = _for(narrow, layer.gate_up), _for(narrow, layer.down)
    if isinstance(layer.activation, str):
        result: torch.Tensor = experts(
            narrow,
            gate_up,
            down,
            ids,
            weights,
            activation=layer.activation,
            gate_up_bias=layer.gate_up_bias,
            down_bias=layer.down_bias,
            interleaved=layer.interleaved,
        )
    else:
        rows, slots, ends = _sorted_by_expert(narrow, ids, gate_up.shape[0])
        hidden = layer.activation(linear(rows, gate_up, bias=layer.gate_up_bias, group_ends=ends))
        rows = linear(hidden, down, bias=layer.down_bias, group_ends=ends)
        shares = torch.where((ids >= 0) & (ids < len(ends)), weights.float(), 0)
        outputs = rows[slots.argsort()].view(*ids.shape, x.shape[-1])
        result = (outputs * shares[..., None]).sum(-2)
    if result.dtype != x.dtype:
        result = result.to(x.dtype)
    return result


def _sorted_by_expert(x: torch.Tensor, ids: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
    """A row of x for each slot, the slots in that order, and where each expert's rows end."""
    chosen, slots = torch.where(ids < 0, count, ids).flatten().sort(stable=True)
    every = torch.arange(count, dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(chosen, every, right=True, out_int32=True)
    return x.reshape(-1, x.shape[-1])[slots // ids.shape[-1]], slots, ends


class _DenseStack(torch.nn.Module):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.weight = as_parameter(weight)
        self.register_parameter("bias", as_parameter(bias))


def _stack(weight: Matrices, bias: torch.Tensor | None) -> Any:
    if isinstance(weight, QuantizedTensor):
        return QuantizedLinear(weight, bias)
    return _DenseStack(weight, bias)


def _matrices(stack: Any) -> Any:
    return stack.quantized_weight if isinstance(stack, QuantizedLinear) else stack.weight


class Experts(torch.nn.Module):
    """rafter.experts with its weights. Dense ones are parameters, and quantised ones are frozen.

    Args:
        gate_up: [E, 2I, H]. down is [E, H, I].
        activation: One of the names that rafter.experts takes. Or a function from [rows, 2I] to
            [rows, I], which then runs between two grouped products, unfused.
    """

    def __init__(
        self,
        gate_up: Matrices,
        down: Matrices,
        *,
        activation: Activation | Gate = "swiglu",
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        self.gate_up, self.down = _stack(gate_up, gate_up_bias), _stack(down, down_bias)
        self.num_experts, self.activation = gate_up.shape[0], activation
        self.interleaved = interleaved

    def _weights(self) -> ExpertWeights:
        first, second = self.gate_up, self.down
        matrices = _matrices(first), _matrices(second)
        return ExpertWeights(*matrices, self.activation, first.bias, second.bias, self.interleaved)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        return run_experts(self._weights(), hidden_states, top_k_index, top_k_weights)


class MoE(torch.nn.Module):
    """rafter.moe with its weights: routes [..., H] and returns the same shape.

    Args:
        router: [E, H].
        options: The keywords of rafter.moe that `experts` does not hold. Those that are
            parameters are trained, and other tensors become buffers.
    """

    def __init__(self, router: torch.Tensor, experts: Experts, top_k: int, **options: Any) -> None:
        super().__init__()
        if not isinstance(experts.activation, str):
            raise ValueError("experts has a function as its activation; MoE needs a named one")
        self.router, self.experts, self.top_k = as_parameter(router), experts, top_k
        self._option_names = tuple(options)
        for name, value in options.items():
            if isinstance(value, QuantizedTensor):
                value = QuantizedLinear(value)
            elif torch.is_tensor(value) and not isinstance(value, torch.nn.Parameter):
                value = torch.nn.Buffer(value)
            setattr(self, name, value)

    def forward(self, x: torch.Tensor) -> Any:
        x, layer = in_16_bits(x), self.experts._weights()
        options = {name: getattr(self, name) for name in self._option_names}
        for name in ("shared_gate_up", "shared_down"):
            if isinstance(options.get(name), QuantizedLinear):
                options[name] = options[name].quantized_weight
            elif name in options:
                options[name] = _for(x, options[name])
        gate_up, down = _for(x, layer.gate_up), _for(x, layer.down)
        options.update(zip(layer._fields[2:], layer[2:], strict=True))
        return moe(x, self.router, gate_up, down, self.top_k, **options)
