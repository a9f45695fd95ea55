"""Reads the weights of the layers that Rafter can stand in for, and puts others in their place.

transformers' layers are known by their attributes, so that it need not be installed.
"""

import copy
from typing import Any

import torch

from rafter._moe import Activation
from rafter.nn._experts import Experts, ExpertWeights, Gate, Matrices
from rafter.nn._linear import QuantizedLinear

_GATED: dict[str, Activation] = {
    "SiLU": "swiglu",
    "SiLUActivation": "swiglu",
    "GELUTanh": "geglu",
    "NewGELUActivation": "geglu",
}
_UNGATED: dict[str, Activation] = {"ReLUSquaredActivation": "relu2"}


def is_linear(module: torch.nn.Module) -> bool:
    """Not a subclass, whose forward pass may do more. Conv1D is GPT-2's transposed Linear."""
    return type(module) is torch.nn.Linear or type(module).__name__ == "Conv1D"


def is_experts(module: torch.nn.Module) -> bool:
    return isinstance(module, Experts) or hasattr(module, "is_concatenated")


def weight_names(module: Any) -> tuple[str, ...]:
    if is_linear(module):
        return ("weight",)
    if isinstance(module, Experts):
        return "gate_up.weight", "down.weight"
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _activation(module: Any) -> Activation | Gate:
    """The fused activation that equals the module's, or else the module's own function."""
    function = type(getattr(module, "act_fn", None)).__name__
    if not module.has_gate:
        return _UNGATED.get(function) or module.act_fn
    if type(module).__name__ == "GptOssExperts" and (module.alpha, module.limit) == (1.702, 7):
        return "clamped_swiglu"
    plain = module.is_concatenated and type(module)._apply_gate.__name__ == "_default_apply_gate"
    return _GATED[function] if plain and function in _GATED else module._apply_gate


def expert_weights(module: Any) -> ExpertWeights:
    if isinstance(module, Experts):
        return module._weights()
    first = "gate_up_proj" if module.has_gate else "up_proj"
    gate_up, down = getattr(module, first), module.down_proj
    return ExpertWeights(
        gate_up.mT if module.is_transposed else gate_up,
        down.mT if module.is_transposed else down,
        _activation(module),
        getattr(module, first + "_bias") if module.has_bias else None,
        module.down_proj_bias if module.has_bias else None,
        not module.is_concatenated,
    )


def matrices_of(module: Any) -> tuple[Any, ...]:
    """The weights of a linear layer or of experts, each viewed as [..., outputs, inputs]."""
    if is_experts(module):
        return expert_weights(module)[:2]
    return (module.weight if isinstance(module, torch.nn.Linear) else module.weight.T,)


def biases_of(module: Any) -> tuple[torch.Tensor | None, ...]:
    return expert_weights(module)[3:5] if is_experts(module) else (module.bias,)


def stand_in(module: Any, matrices: list[Matrices], biases: tuple[Any, ...]) -> torch.nn.Module:
    """Rafter's form of `module`, with other weights."""
    if not is_experts(module):
        return QuantizedLinear(matrices[0], biases[0]).train(module.training)  # type: ignore[arg-type]
    layer = expert_weights(module)
    activation = layer.activation
    if getattr(activation, "__self__", None) is module:  # That would keep the old weights alive.
        emptied: Any = copy.copy(module)
        emptied._parameters = {}
        activation = emptied._apply_gate
    return Experts(
        *matrices,
        activation=activation,
        gate_up_bias=biases[0],
        down_bias=biases[1],
        interleaved=layer.interleaved,
    ).train(module.training)


def replace(model: torch.nn.Module, name: str, new: torch.nn.Module) -> None:
    """Also hands on the hook with which accelerate brings a layer's inputs to its device."""
    hook = getattr(model.get_submodule(name), "_hf_hook", None)
    if hook is not None and not hasattr(new, "_hf_hook"):
        from accelerate.hooks import add_hook_to_module  # type: ignore[import-not-found,import-untyped,unused-ignore]

        add_hook_to_module(new, hook)
    model.set_submodule(name, new)
