"""The steps by which from_pretrained loads a quantised checkpoint.

Rafter's own reader, which checks every scale, loads the quantised layers, and transformers loads
the rest. Meanwhile each such layer holds one blank parameter of its final size, so that a device
map counts and places it rightly.
"""

import re
from collections import defaultdict
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from rafter.nn import _layers
from rafter.nn._experts import Matrices
from rafter.nn._quantize import SAVED_CONFIG
from rafter.transformers._stored import CALIBRATION, StoredLayer, is_narrow, read_tensors


class RafterConfig(QuantizationConfigMixin):
    """It says no more than who loads the checkpoint, since the tensors show their own formats."""

    def __init__(self, version: int = SAVED_CONFIG["version"], **_: Any) -> None:
        if version != SAVED_CONFIG["version"]:
            raise ValueError(
                f"the checkpoint's quantization_config has version {version!r}; this Rafter reads "
                f"version {SAVED_CONFIG['version']}"
            )
        vars(self).update(SAVED_CONFIG)


def _owner(name: str, layers: dict[str, Any], prefix: str) -> tuple[str, str] | None:
    """The layer that a tensor is in, and its name there. A checkpoint may lack or add `prefix`."""
    for candidate in (name, f"{prefix}.{name}", name.removeprefix(prefix + ".")):
        layer = candidate
        while layer := layer.rpartition(".")[0]:
            if layer in layers:
                return layer, candidate[len(layer) + 1 :]
    return None


def _find_layers(model: Any, tensors: dict[str, Matrices]) -> list[StoredLayer]:
    """Checks all that the checkpoint has for each layer with a quantised weight."""
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    prefix, state = model.base_model_prefix, model.state_dict()
    modules = {
        name: module
        for name, module in model.named_modules()
        if _layers.is_linear(module) or _layers.is_experts(module)
    }
    other_experts = {name: m for name, m in model.named_modules() if name.endswith(".experts")}
    contents: dict[str, dict[str, Matrices]] = defaultdict(dict)
    for name, value in tensors.items():
        renamed = rename_source_key(name, renamings, [])[0]
        if owner := _owner(renamed, modules, prefix):
            contents[owner[0]][owner[1]] = value
        elif is_narrow(value):
            target = rename_source_key(name, renamings, converters, prefix, state)[0]
            is_weight = target in state and state[target].is_floating_point()
            if is_weight or _owner(renamed, other_experts, prefix):
                raise NotImplementedError(
                    f'tensor "{name}" is quantised; Rafter takes that only for a plain linear '
                    "layer, or for experts that have an experts_implementation"
                )
    layers = []
    for name, content in contents.items():
        if any(map(is_narrow, content.values())):
            layers.append(layer := StoredLayer(name, modules[name]))
            for key, value in content.items():
                layer.add(key, value)
            layer.check()
    return layers


def _vacate(module: Any, byte_count: int) -> None:
    """Empty tensors keep the parameters' names, for a parent's initialiser that uses them."""
    for name, parameter in list(module.named_parameters(recurse=False)):
        delattr(module, name)
        setattr(module, name, torch.empty((0,) * parameter.ndim, device="cpu"))
    blank = torch.empty(byte_count // 2, dtype=torch.bfloat16, device="meta")
    module.reserved = torch.nn.Parameter(blank)
    module._is_hf_initialized = True


class RafterQuantizer(HfQuantizer):
    def __init__(self, *_: Any, **__: Any) -> None:
        # What is left for transformers is not quantised, and must be cast to the model's dtype.
        super().__init__(RafterConfig(), pre_quantized=False)
        self._layers: list[StoredLayer] = []

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise NotImplementedError(
                f"the device map uses {sorted(places)}, and Rafter cannot offload a quantised "
                "model; it must lie wholly on GPUs, or on the CPU"
            )

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self._layers = _find_layers(model, read_tensors(options["checkpoint_files"]))
        ours = {CALIBRATION}
        for layer in self._layers:
            _vacate(model.get_submodule(layer.name), layer.byte_count())
            model.all_tied_weights_keys.pop(layer.name + ".weight", None)
            ours.add(
                rf"(^|\.){re.escape(layer.name.removeprefix(model.base_model_prefix + '.'))}\."
            )
        for listing in ("_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_load_unexpected"):
            setattr(model, listing, ours.union(getattr(model, listing) or ()))

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        while self._layers:
            layer = self._layers.pop()
            module = model.get_submodule(layer.name)
            device = module.reserved.device
            del module.reserved
            _layers.replace(model, layer.name, layer.load(module, device))
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        """As a frozen base for adapters."""
        return True

    @property
    def is_compileable(self) -> bool:
        return True
