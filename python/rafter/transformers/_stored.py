"""Finds the layers whose weights a checkpoint holds quantised, and puts their pieces together."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from rafter._checkpoint import load_weights
from rafter._quantized import QuantizedTensor
from rafter.nn import _layers
from rafter.nn._experts import Matrices
from rafter.nn._quantize import stored_bytes

# Activations and the KV cache stay in 16 bits, so their calibration has no use.
CALIBRATION = r"(^|\.)(input_scale|input_global_scale|output_scale|[qkv]_scale)$"

_ONE_EXPERTS = re.compile(r"(\d+)\.(\w+)\.(weight|bias)")
_STACKED = re.compile(r"(gate_up|up|down)(?:_proj)?(?:[._](weight|bias))?")
# Which of a layer's two stacks a projection is in, and which part of that it is.
_PROJECTIONS = {"gate_proj": (0, 0), "up_proj": (0, 1), "down_proj": (1, 0)}
_PROJECTIONS |= {"w1": (0, 0), "w3": (0, 1), "w2": (1, 0)}


def _index_or_file(files: Sequence[str]) -> Path:
    first = Path(files[0])
    if len(files) == 1:
        return first
    for index in sorted(first.parent.glob("*.safetensors.index*.json")):  # One for each variant.
        if first.name in json.loads(index.read_text())["weight_map"].values():
            return index
    return first.parent


def read_tensors(files: Sequence[str] | None) -> dict[str, Matrices]:
    """As load_weights, which has no names for FP8 weights or for a QuantizedLinear's MXFP4."""
    if not files or not files[0].endswith(".safetensors"):
        raise NotImplementedError("Rafter loads quantised weights from safetensors files only")
    tensors: dict[str, Any] = load_weights(_index_or_file(files), framework="torch")
    for name in [name for name in tensors if name.endswith(".weight")]:
        codes, scales = tensors[name], tensors.get(name + "_scale")
        if not (torch.is_tensor(codes) and torch.is_tensor(scales)):
            continue
        if (codes.dtype, scales.dtype) == (torch.uint8, torch.float8_e8m0fnu):
            tensors[name] = QuantizedTensor(codes, scales, format="mxfp4")
        elif codes.dtype == torch.float8_e4m3fn:
            blocks, factor = (scales, 1.0) if scales.ndim == codes.ndim else (None, scales)
            tensors[name] = QuantizedTensor(codes, blocks, factor, "fp8")
        else:
            continue
        values = tensors.pop(name + "_scale").float()
        if not (values.isfinite() & (values >= 0)).all():
            raise OSError(f'tensor "{name}_scale" has a scale that is negative, infinite or NaN')
    return tensors


def is_narrow(value: Matrices) -> bool:
    """Also in the formats that Rafter lacks, so that those are refused and not cast to floats."""
    if isinstance(value, QuantizedTensor):
        return True
    return value.dtype.itemsize == 1 or not value.is_floating_point()


def _cat(pieces: Sequence[torch.Tensor], count: int, device: torch.device) -> torch.Tensor:
    """Each of `count` experts' pieces, one under the other: [count, rows, ...]."""
    rows = [len(piece) for piece in pieces]
    joined = pieces[0].new_empty((sum(rows), *pieces[0].shape[1:]), device=device)
    for place, piece in zip(torch.split(joined, rows), pieces, strict=True):
        place.view(torch.uint8).copy_(piece.contiguous().view(torch.uint8))
    return torch.unflatten(joined, 0, (count, -1))


def _stack(pieces: Sequence[Any], count: int, device: torch.device) -> Matrices:
    first = pieces[0]
    if not isinstance(first, QuantizedTensor):
        return _cat(pieces, count, device)
    factors = [torch.as_tensor(piece.global_scale).flatten() for piece in pieces]
    if len({len(factor) for factor in factors}) > 1:
        factors = [f.repeat_interleave(first.shape[0] // len(f)) for f in factors]
    return QuantizedTensor(
        _cat([piece.codes for piece in pieces], count, device),
        None if first.scales is None else _cat([piece.scales for piece in pieces], count, device),
        torch.cat(factors).view(count, -1).to(device),
        first.format,
    )


def _kind(piece: Any) -> str:
    if not isinstance(piece, QuantizedTensor):
        return f"{piece.dtype} {list(piece.shape)}"
    blocks = "" if piece.scales is None else f" with scales {list(piece.scales.shape)}"
    return f"{piece.format} {list(piece.shape)}{blocks}"


class _Slot:
    """One weight or bias of a layer, which is stored whole or as a piece for each expert."""

    def __init__(self, name: str, like: torch.Tensor, parts: int) -> None:
        self.name, self.shape, self.dtype, self.parts = name, tuple(like.shape), like.dtype, parts
        self.whole: Matrices | None = None
        self.pieces: dict[tuple[int, int], Matrices] = {}

    def stored(self) -> list[Any]:
        if self.whole is not None:
            return [self.whole]
        return [self.pieces[place] for place in sorted(self.pieces)]

    def check(self) -> None:
        stored, shape = self.stored(), self.shape
        if not stored:
            raise OSError(f"the checkpoint lacks {self.name}")
        if self.whole is None:
            shape = (shape[1] // self.parts, *shape[2:])
            if len(stored) != self.shape[0] * self.parts or max(self.pieces)[0] >= self.shape[0]:
                raise OSError(
                    f"the checkpoint has {len(stored)} pieces of {self.name}; the config needs "
                    f"{self.parts} for each of the experts 0 to {self.shape[0] - 1}"
                )
        kinds = sorted({_kind(piece) for piece in stored})
        if len(kinds) > 1 or tuple(stored[0].shape) != shape:
            raise OSError(
                f"the checkpoint has {self.name} as {' and '.join(kinds)}; the config needs "
                f"{list(shape)}, in one format"
            )
        if torch.is_tensor(stored[0]) and is_narrow(stored[0]):
            raise OSError(f"the checkpoint has {self.name} as {kinds[0]}, and no scales for it")

    def load(self, device: torch.device) -> Any:
        value = self.whole
        if value is None:
            value = _stack(self.stored(), self.shape[0], device)
        if isinstance(value, QuantizedTensor):
            return value.to(device)
        return value.to(device, self.dtype)


class StoredLayer:
    """What a checkpoint has for a linear layer, or for a layer's experts."""

    def __init__(self, name: str, module: Any) -> None:
        self.name, self._is_experts = name, _layers.is_experts(module)
        self._transposed = getattr(module, "is_transposed", not isinstance(module, torch.nn.Linear))
        self._concatenated = getattr(module, "is_concatenated", False)
        parts = (2 if getattr(module, "has_gate", False) else 1, 1)
        names = [f"{name}.{own}" for own in _layers.weight_names(module)]
        weights, biases = _layers.matrices_of(module), _layers.biases_of(module)
        self._weights = list(map(_Slot, names, weights, parts))
        self._biases = [
            None if bias is None else _Slot(f"the bias of {own}", bias, count)
            for own, bias, count in zip(names, biases, parts, strict=False)
        ]

    def _slots(self) -> list[_Slot]:
        return [slot for slot in (*self._weights, *self._biases) if slot]

    def _place(self, key: str) -> tuple[int, str | None, tuple[int, int] | None] | None:
        """The stack, "weight" or "bias", and for a piece its expert and part."""
        if not self._is_experts:
            return (0, key, None) if key in ("weight", "bias") else None
        if found := _STACKED.fullmatch(key):
            return int(found[1] == "down"), found[2], None
        found = _ONE_EXPERTS.fullmatch(key)
        if not (found and found[2] in _PROJECTIONS and self._concatenated):
            return None
        stack, part = _PROJECTIONS[found[2]]
        return stack, found[3], (int(found[1]), part % self._weights[stack].parts)

    def add(self, key: str, value: Matrices) -> None:
        """Takes the tensor that is called `key` within this layer."""
        if re.search(CALIBRATION, key):
            return
        place = self._place(key)
        slot = place and (self._biases if place[1] == "bias" else self._weights)[place[0]]
        if not (place and slot):
            raise NotImplementedError(
                f'the checkpoint has "{self.name}.{key}", which Rafter cannot apply to a quantised '
                "layer"
            )
        if place[2] is not None:
            slot.pieces[place[2]] = value
        elif self._transposed and torch.is_tensor(value) and key.endswith("_proj"):
            slot.whole = value.mT
        else:
            slot.whole = value

    def check(self) -> None:
        for slot in self._slots():
            slot.check()

    def byte_count(self) -> int:
        return sum(stored_bytes(piece) for slot in self._slots() for piece in slot.stored())

    def load(self, module: torch.nn.Module, device: torch.device) -> torch.nn.Module:
        """The stand-in for `module`."""
        biases = tuple(slot.load(device) if slot else None for slot in self._biases)
        return _layers.stand_in(module, [slot.load(device) for slot in self._weights], biases)
