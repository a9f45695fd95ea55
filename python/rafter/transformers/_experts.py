"""experts_implementation="rafter"."""

import torch

from rafter.nn._experts import run_experts
from rafter.nn._layers import expert_weights


def experts_forward(
    module: torch.nn.Module,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    return run_experts(expert_weights(module), hidden_states, top_k_index, top_k_weights)
