"""The dtype in which a module computes."""

import torch


def in_16_bits(x: torch.Tensor) -> torch.Tensor:
    """Follows autocast, as PyTorch's own products do. Without it, nothing is narrowed unasked."""
    if x.dtype.itemsize == 2:
        return x
    if not torch.is_autocast_enabled(x.device.type):
        raise ValueError(
            f"the activations are {x.dtype}, and Rafter computes in 16 bits; load the model with "
            "dtype=torch.bfloat16 or torch.float16, or call it under torch.autocast"
        )
    return x.to(torch.get_autocast_dtype(x.device.type))
