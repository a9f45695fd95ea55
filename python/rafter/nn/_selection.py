"""Which of a model's layers are quantised."""

from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch

from rafter._quantized import FORMATS, Format
from rafter.nn import _layers
from rafter.nn._linear import QuantizedLinear

_HEAD_NAMES = ("lm_head", "head", "output", "score", "classifier")


def _lineage(name: str) -> list[str]:
    """The names of a module and of all above it, but for the model itself."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


def _is_router(model: torch.nn.Module, name: str) -> bool:
    """A plain MLP may have a `gate` too, so that name counts only beside experts."""
    parent, _, own = name.rpartition(".")
    gates_experts = own.endswith("gate") and hasattr(model.get_submodule(parent), "experts")
    return gates_experts or own == "router" or "Router" in type(model.get_submodule(name)).__name__


def _is_head(model: torch.nn.Module, name: str) -> bool:
    declared = getattr(model, "get_output_embeddings", lambda: None)()
    return model.get_submodule(name) is declared or name in _HEAD_NAMES


def _obstacle(module: torch.nn.Module, format: Format, holders: dict[int, set[int]]) -> str | None:
    if any(isinstance(part, QuantizedLinear) for part in module.modules()):
        return "it is quantised already"
    if not (_layers.is_linear(module) or _layers.is_experts(module)):
        return f"{type(module).__name__} is no plain linear layer"
    if any(len(holders[id(weight)]) > 1 for weight in module.parameters()):
        return "another layer shares its weight"
    multiple = 16 if format == "fp8" else FORMATS[format].block
    for matrices in _layers.matrices_of(module):
        if matrices.shape[-1] % multiple:
            return f"its {matrices.shape[-1]} inputs are no multiple of {multiple}"
    return None


def select(
    model: torch.nn.Module, format: Format, skip: Sequence[str], routers: bool, head: bool
) -> tuple[list[list[str]], dict[str, str]]:
    """All the names of each layer to quantise, and the reason for each layer that is left."""
    names: dict[torch.nn.Module, list[str]] = defaultdict(list)
    holders: dict[int, set[int]] = defaultdict(set)
    for name, module in model.named_modules(remove_duplicate=False):
        for parameter in module.parameters(recurse=False):
            holders[id(parameter)].add(id(module))
        if name and (
            isinstance(module, torch.nn.Linear)
            or _layers.is_linear(module)
            or _layers.is_experts(module)
        ):
            names[module].append(name)

    chosen, skipped, unused = [], {}, set(skip)
    for module, aliases in names.items():
        lineage = [part for alias in aliases for part in _lineage(alias)]
        patterns = {glob for glob in skip if any(fnmatchcase(part, glob) for part in lineage)}
        unused -= patterns
        if patterns:
            skipped[aliases[0]] = f"it matches {min(patterns)!r}"
        elif not routers and any(_is_router(model, part) for part in lineage):
            skipped[aliases[0]] = "it is a router"
        elif not head and any(_is_head(model, part) for part in lineage):
            skipped[aliases[0]] = "it is the output head"
        elif obstacle := _obstacle(module, format, holders):
            skipped[aliases[0]] = obstacle
        else:
            chosen.append(aliases)
    if unused:
        raise ValueError(f"skip has {min(unused)!r}, which matches no linear layer or experts")
    if not names:
        raise ValueError(
            f"the {type(model).__name__} holds no linear layer or experts; for a single layer, "
            "use QuantizedLinear(rafter.quantize(layer.weight), layer.bias)"
        )
    return chosen, skipped
