"""Sends the checkpoints that Rafter can run to its quantiser, and leaves all others as they were.

transformers refuses a second quantiser for a method, so those that it has are wrapped in its table.
"""

import json
import os
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from transformers.quantizers import auto
from transformers.utils.hub import cached_file

from rafter.nn._quantize import SAVED_CONFIG
from rafter.transformers._quantizer import RafterConfig, RafterQuantizer

_CONFIGS: dict[str, Any] = auto.AUTO_QUANTIZATION_CONFIG_MAPPING
_QUANTIZERS: dict[str, Any] = auto.AUTO_QUANTIZER_MAPPING
_DOWNLOAD_OPTIONS = ("cache_dir", "proxies", "token", "local_files_only", "revision", "subfolder")


def _is_nvfp4(settings: dict[str, Any]) -> bool:
    groups = (settings.get("config_groups") or {}).values()
    formats = [part.get("format") for part in (settings, *groups) if isinstance(part, dict)]
    return "nvfp4-pack-quantized" in formats


def _claim_compressed_tensors() -> None:
    stock = _CONFIGS["compressed-tensors"]

    class Chooser:
        @staticmethod
        def from_dict(settings: dict[str, Any]) -> Any:
            if not _is_nvfp4(settings):
                return stock.from_dict(settings)
            if settings.get("transform_config"):
                raise NotImplementedError(
                    "the checkpoint has a transform_config, and Rafter applies no transforms"
                )
            return RafterConfig()

    _CONFIGS["compressed-tensors"] = Chooser


def _claim_modelopt() -> None:
    class Chooser:
        @staticmethod
        def from_dict(_settings: dict[str, Any]) -> RafterConfig:
            return RafterConfig()

    _CONFIGS["modelopt"] = Chooser


def _claim_mxfp4() -> None:
    stock = _QUANTIZERS["mxfp4"]

    def choose(config: Any, pre_quantized: bool = True, **options: Any) -> Any:
        if pre_quantized and not config.dequantize:
            return RafterQuantizer()
        return stock(config, pre_quantized=pre_quantized, **options)

    _QUANTIZERS["mxfp4"] = choose


def _is_named_beside(path: Any, commit: str | None, options: dict[str, Any]) -> bool:
    """Whether there is an hf_quant_config.json, and it says that the weights are quantised."""
    if os.path.isfile(path):
        return False
    found = cached_file(
        str(path),
        "hf_quant_config.json",
        **{name: options[name] for name in _DOWNLOAD_OPTIONS if name in options},
        _commit_hash=commit,
        _raise_exceptions_for_gated_repo=False,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    if found is None:
        return False
    try:
        return bool(json.loads(Path(found).read_bytes())["quantization"]["quant_algo"])
    except (ValueError, LookupError, TypeError) as error:
        raise OSError(f"{found} must be JSON with a quantization.quant_algo: {error!r}") from error


def _claim_unmarked_modelopt() -> None:
    """ModelOpt may leave config.json unmarked, and transformers has no hook that comes so early."""
    base: Any = PreTrainedConfig
    stock = base.get_config_dict.__func__

    def get_config_dict(cls: Any, /, pretrained_model_name_or_path: Any, **options: Any) -> Any:
        path = pretrained_model_name_or_path
        config, unused = stock(cls, path, **options)
        if "model_type" in config and not options.get("gguf_file"):
            marked = "quant_method" in (config.get("quantization_config") or ())
            if not marked and _is_named_beside(path, config.get("_commit_hash"), options):
                config["quantization_config"] = {"quant_method": "modelopt"}
        return config, unused

    base.get_config_dict = classmethod(get_config_dict)


def claim_checkpoints() -> None:
    _CONFIGS[SAVED_CONFIG["quant_method"]] = RafterConfig
    _QUANTIZERS[SAVED_CONFIG["quant_method"]] = RafterQuantizer
    _claim_compressed_tensors()
    _claim_modelopt()
    _claim_unmarked_modelopt()
    _claim_mxfp4()
