"""Quantised checkpoints through from_pretrained."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from small_models import RAFTER, assert_same_model, small_model, tokens

import rafter
import rafter.transformers
from rafter.nn import Experts, QuantizedLinear, quantize_model

SAMPLES = Path(__file__).parents[1] / "checkpoint" / "samples"
PROJECTION = re.compile(r".*(_proj|\.w[123])\.weight")
CONFIGS = {
    "modelopt": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "compressed-tensors": {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"},
    "mxfp4": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]},
}


def load(path, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        path, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def stored_form(tool, name, weight):
    """The tensors that a tool writes for a weight, and the values that they stand for."""
    if tool == "mxfp4":
        if not name.endswith(("gate_up_proj", "down_proj")):
            return {name: weight}, weight
        w = rafter.quantize(weight.mT, "mxfp4")
        parts = {"_blocks": w.codes.unflatten(-1, (-1, 16)), "_scales": w.scales.view(torch.uint8)}
        return {name + end: part for end, part in parts.items()}, w.dequantize().mT.contiguous()
    if not PROJECTION.fullmatch(name):
        return {name: weight}, weight
    w = rafter.quantize(weight)
    if tool == "compressed-tensors":
        parts = {"_packed": w.codes, "_scale": w.scales, "_global_scale": 1 / w.global_scale[None]}
    elif "self_attn" in name:  # As in its mixed-precision checkpoints.
        w = rafter.quantize(weight, "fp8", granularity="tensor")
        parts = {"": w.codes, "_scale": w.global_scale}
    else:
        parts = {"": w.codes, "_scale": w.scales, "_scale_2": w.global_scale}
    calibration = "input_scale" if tool == "modelopt" else "input_global_scale"
    tensors = {name + end: part for end, part in parts.items()}
    return tensors | {name.removesuffix("weight") + calibration: torch.ones(())}, w.dequantize()


def write_checkpoint(folder, family, tool):
    """Returns the stock model with the same values."""
    model = small_model(family)
    model.save_pretrained(folder / "dense")
    model.save_pretrained(folder)
    forms = {
        name: stored_form(tool, name, tensor * (1 + index % 3 / 2))  # Unequal global scales.
        for index, (name, tensor) in enumerate(load_file(folder / "model.safetensors").items())
    }
    stored = {name: part for parts, _ in forms.values() for name, part in parts.items()}
    save_file(stored, folder / "model.safetensors")
    save_file({name: form[1] for name, form in forms.items()}, folder / "dense/model.safetensors")
    edit_json(folder / "config.json", quantization_config=CONFIGS[tool])
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return load(folder / "dense", dtype=torch.bfloat16, **eager)


def formats(model):
    return {module.format for module in model.modules() if isinstance(module, QuantizedLinear)}


@pytest.mark.parametrize("sample", ["modelopt", "compressed_tensors"])
def test_what_the_tools_wrote(device, sample):
    model = load(SAMPLES / sample, attn_implementation="rafter").to(device)
    expected = load_file(SAMPLES / f"{sample}.expected.safetensors")
    layers = {name: m for name, m in model.named_modules() if isinstance(m, QuantizedLinear)}
    assert len(layers) == 7
    for name, layer in layers.items():
        assert layer.weight.nbytes == layer.in_features * layer.out_features // 2
        values = layer.quantized_weight.dequantize().cpu()
        torch.testing.assert_close(values, expected[name + ".weight"].float(), rtol=8e-3, atol=0)
    stock = transformers.LlamaForCausalLM(model.config).to(device, torch.bfloat16)
    stock.load_state_dict(model.state_dict() | expected, strict=False)
    ids = torch.randint(0, 8, (2, 9), device=device)
    stock.set_attn_implementation("eager")
    assert_same_model(lambda form: form(ids).logits, stock, load(SAMPLES / sample).to(device))


@pytest.mark.parametrize(
    ("family", "tool"),
    [("mixtral", "compressed-tensors"), ("qwen3_moe", "compressed-tensors"), ("gpt_oss", "mxfp4")],
)
def test_experts_stay_in_4_bits(device, tmp_path, family, tool):
    stock, ids = write_checkpoint(tmp_path, family, tool).to(device), tokens(2, 9, device)
    model = load(tmp_path, **RAFTER).to(device)
    for ours, theirs in zip(model.model.layers, stock.model.layers, strict=True):
        assert isinstance(ours.mlp.experts, Experts)
        assert ours.mlp.experts.gate_up.weight.nbytes == theirs.mlp.experts.gate_up_proj.nbytes / 4
    assert_same_model(lambda form: form(ids).logits, stock, model)
    assert model.generate(ids, max_new_tokens=2).shape == (2, 11)


def test_mixed_precision_named_only_beside_the_config(tmp_path):
    stock = write_checkpoint(tmp_path, "qwen3_moe", "modelopt")
    shutil.copy(tmp_path / "dense/config.json", tmp_path)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    model = transformers.Qwen3MoeForCausalLM.from_pretrained(tmp_path)
    assert formats(model) == formats(load(tmp_path)) == {"fp8", "nvfp4"}
    ours, theirs = model.model.layers[1], stock.model.layers[1]
    for layer, weight in [
        (ours.self_attn.k_proj, theirs.self_attn.k_proj.weight),
        (ours.mlp.experts.gate_up, theirs.mlp.experts.gate_up_proj),
        (ours.mlp.experts.down, theirs.mlp.experts.down_proj),
    ]:
        torch.testing.assert_close(layer.quantized_weight.dequantize(torch.bfloat16), weight)
    (tmp_path / "hf_quant_config.json").write_text("{")
    with pytest.raises(OSError, match=r"hf_quant_config\.json must be JSON"):
        load(tmp_path)


def test_another_dtype_and_no_head(tmp_path):
    write_checkpoint(tmp_path, "mixtral", "compressed-tensors")
    model = transformers.AutoModel.from_pretrained(tmp_path, dtype=torch.float16)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}
    assert formats(model) == {"nvfp4"}
    assert model(tokens(1, 4)).last_hidden_state.isfinite().all()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8"])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "gpt2"])
def test_a_quantised_model_is_saved_and_loaded_to_the_bit(tmp_path, family, format):
    model, ids = small_model(family), tokens(1, 5)
    quantize_model(model, format, head=True)
    expected = model(ids).logits
    for folder in (tmp_path / "first", tmp_path / "second"):
        model.save_pretrained(folder, max_shard_size="40KB")
        model = load(folder, attn_implementation="eager")
        assert formats(model) == {format}
        assert torch.equal(model(ids).logits, expected)


def test_device_maps(device, tmp_path):
    pytest.importorskip("accelerate")
    write_checkpoint(tmp_path, "gpt_oss", "mxfp4")
    model = load(tmp_path, device_map="auto" if device == "cuda" else device, **RAFTER)
    assert {tensor.device.type for tensor in model.state_dict().values()} == {device}
    assert model(tokens(1, 4, device)).logits.isfinite().all()
    with pytest.raises(NotImplementedError, match="cannot offload"):
        load(tmp_path, device_map={"model": device, "lm_head": "disk"})


def test_other_checkpoints_are_left_to_transformers(tmp_path):
    write_checkpoint(tmp_path, "gpt_oss", "mxfp4")
    config = transformers.Mxfp4Config(dequantize=True)
    quantizer = transformers.quantizers.AutoHfQuantizer.from_config(config, pre_quantized=True)
    assert type(quantizer).__name__ == "Mxfp4HfQuantizer"
    assert not hasattr(
        transformers.AutoConfig.from_pretrained(tmp_path / "dense"), "quantization_config"
    )


EXPERT = "model.layers.0.mlp.experts.1."
QUERY = "model.layers.1.self_attn.q_proj."


def without(prefix):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith(prefix)]


def with_tensor(name, value):
    return lambda tensors: tensors.update({name: value})


def with_nan_scale(tensors):
    tensors[EXPERT + "up_proj.weight_scale"].view(torch.uint8)[2, 1] = 0x7F


def with_quantised_embedding(tensors):
    name = "model.embed_tokens.weight"
    w = rafter.quantize(tensors[name])
    tensors.update({name: w.codes, name + "_scale": w.scales, name + "_scale_2": w.global_scale})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (without(EXPERT + "up_proj"), OSError, "7 pieces of model.layers.0.mlp.experts.gate_up"),
        (with_nan_scale, OSError, r"up_proj.weight_scale.* \[2, 1\]"),
        (without(QUERY + "weight_scale"), OSError, "q_proj.weight as .* and no scales"),
        (with_tensor(QUERY + "weight_scale", -torch.ones(())), OSError, "negative"),
        (with_tensor(QUERY + "pre_quant_scale", torch.ones(64)), NotImplementedError, "pre_quant"),
        (with_tensor(QUERY + "weight", torch.ones(64, 64).char()), NotImplementedError, "_scale"),
        (with_quantised_embedding, NotImplementedError, "embed_tokens.weight"),
    ],
)
def test_a_faulty_checkpoint_is_refused(tmp_path, change, error, message):
    write_checkpoint(tmp_path, "qwen3_moe", "modelopt")
    edit_tensors(tmp_path, change)
    with pytest.raises(error, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"moe_intermediate_size": 48}, OSError, r"nvfp4 \[32, 64\].* needs \[48, 64\]"),
        ({"attention_bias": True}, OSError, "lacks the bias of"),
        ({"quantization_config": {"quant_method": "rafter", "version": 2}}, ValueError, "version"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, changes, error, message):
    write_checkpoint(tmp_path, "qwen3_moe", "modelopt")
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(error, match=message):
        load(tmp_path)


def test_experts_without_an_implementation_are_refused(tmp_path):
    """transformers would only warn of Llama 4's, and leave them random."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 8, "num_hidden_layers": 1}
    config = transformers.Llama4TextConfig(**sizes, num_local_experts=1, num_attention_heads=8)
    config.quantization_config = CONFIGS["compressed-tensors"]
    config.save_pretrained(tmp_path)
    name = "model.layers.0.feed_forward.experts.0.up_proj.weight"
    tensors, _ = stored_form("compressed-tensors", name, torch.randn(32, 32))
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(NotImplementedError, match="have an experts_implementation"):
        load(tmp_path)
