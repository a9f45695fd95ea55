"""rafter.nn's modules, and quantising a model in place."""

import copy
import math
import weakref

import pytest
import torch
from small_models import assert_same_model, small_model, tokens

import rafter
from rafter.nn import Experts, MoE, QuantizedLinear, quantize_model


def normal(*shape, device="cpu"):
    return (torch.randn(*shape, device=device) / 4).bfloat16()


def stack(*sizes):
    layers = [torch.nn.Linear(inputs, outputs) for inputs, outputs in sizes]
    return torch.nn.Sequential(*layers).bfloat16()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8"])
def test_a_layer_moves_and_keeps_its_bits(device, format):
    weight, bias, x = rafter.quantize(normal(48, 64), format), normal(48), normal(3, 64)
    layer = copy.deepcopy(QuantizedLinear(weight, bias)).half().to(device, torch.bfloat16)
    assert torch.equal(layer.quantized_weight.dequantize().cpu(), weight.dequantize())
    expected = rafter.linear(x.to(device), weight.to(device), bias=layer.bias)
    blank = QuantizedLinear(rafter.quantize(0 * normal(48, 64), format), 0 * bias).to(device)
    blank.load_state_dict(layer.state_dict())
    assert torch.equal(layer(x.to(device)), expected)
    assert torch.equal(blank(x.to(device)), expected)


def test_the_whole_mixture(device):
    x, router, down = (normal(*shape, device=device) for shape in [(5, 64), (4, 64), (4, 64, 32)])
    gate_up = rafter.quantize(normal(4, 64, 64, device=device))
    options = {"score": "sigmoid", "selection_bias": normal(4, device=device)}
    options |= {"shared_gate_up": rafter.quantize(x.new_ones(64, 64) / 16), "shared_down": down[0]}
    layer = MoE(router, Experts(gate_up, down, activation="geglu"), 2, **options)
    expected = rafter.moe(x, router, gate_up, down, 2, activation="geglu", **options)
    assert {name for name, _ in layer.named_parameters()} == {"router", "experts.down.weight"}
    with torch.no_grad():
        assert torch.equal(layer.cpu().to(device)(x), expected)
        assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), expected)


def with_rounded_weights(model, names, format):
    """The stock model, holding the values that the quantised one has."""
    twin = copy.deepcopy(model)
    for name in names:
        module = twin.get_submodule(name)
        transposed = getattr(module, "is_transposed", type(module).__name__ == "Conv1D")
        for own, parameter in module.named_parameters():
            if "bias" not in own:
                weight = parameter.data.mT if transposed else parameter.data
                weight.copy_(rafter.quantize(weight, format).dequantize())
    return twin


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen3_moe", "gpt_oss", "gpt2"])
def test_a_model_is_quantised_in_place(device, family, format):
    stock, ids = small_model(family, device), tokens(2, 9, device)
    model = copy.deepcopy(stock)
    report = quantize_model(model, format)
    names = [layer.name for layer in report.layers]
    assert len(names) == {"llama": 14, "gpt2": 8}.get(family, 10)
    assert report.skipped == {"lm_head": "it is the output head"}
    for layer in report.layers:
        assert layer.bytes_after < 0.29 * layer.bytes_before
        assert 0.08 < layer.weight_error < 0.13
    for name, parameter in model.named_parameters():  # Routers among them.
        if "experts" not in name:
            assert torch.equal(parameter, stock.get_parameter(name))
    assert_same_model(lambda m: m(ids).logits, with_rounded_weights(stock, names, format), model)


def test_the_old_weights_are_freed():
    model = small_model("gpt_oss", swiglu_limit=5.0)
    model.model.layers[0].mlp.experts.limit = 5.0  # The module's own gate must then be kept.
    old = [weakref.ref(layer.mlp.experts.down_proj) for layer in model.model.layers]
    quantize_model(model)
    assert [reference() for reference in old] == [None, None]
    assert model(tokens(1, 3)).logits.isfinite().all()


def test_a_probe_finds_the_layer_that_matters():
    class Sum(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.faint, self.loud = stack((64, 64), (64, 64))

        def forward(self, x):
            return self.faint(x).float() / 100 + torch.dropout(self.loud(x), 0.5, self.training)

    model, x = Sum(), normal(16, 64)
    report = quantize_model(model, probe=lambda model: model(x))
    loud, faint = report.layers
    assert (loud.name, faint.name) == ("loud", "faint")
    assert loud.sensitivity == pytest.approx(100 * faint.sensitivity, rel=0.3)
    assert loud.sensitivity == pytest.approx(loud.weight_error, rel=0.3)
    assert f"{loud.output_error:.2%}" in str(report).splitlines()[1]
    assert model.training


def test_what_is_left_alone_and_why():
    def model():
        names = ["gate", "experts", "narrow", "kept", "tied", "twin", "lm_head"]
        layers = stack(*[(24 if name == "narrow" else 32, 32) for name in names])
        layers[5].weight = layers[4].weight
        return torch.nn.ModuleDict(zip(names, layers, strict=True))

    assert quantize_model(model(), skip="ke*").skipped == {
        "gate": "it is a router",
        "narrow": "its 24 inputs are no multiple of 16",
        "kept": "it matches 'ke*'",
        "tied": "another layer shares its weight",
        "twin": "another layer shares its weight",
        "lm_head": "it is the output head",
    }
    whole = model()
    assert set(quantize_model(whole, routers=True, head=True).skipped) == {"narrow", "tied", "twin"}
    assert quantize_model(whole).skipped["kept"] == "it is quantised already"


def test_a_refused_model_is_unchanged():
    model = stack((32, 32), (32, 32))
    for options, error, message in [
        ({"format": "int4"}, ValueError, "format is 'int4'"),
        ({"skip": ["down_proj"]}, ValueError, "matches no linear layer"),
        ({"probe": lambda model: "logits"}, TypeError, "probe returned str"),
    ]:
        with pytest.raises(error, match=message):
            quantize_model(model, **options)
    model[1].weight.data[3, 4] = math.nan
    with pytest.raises(ValueError, match="1 has a weight that is NaN"):
        quantize_model(model)
    with pytest.raises(ValueError, match=r"torch\.float32"):
        quantize_model(model.float())
    assert [type(layer) for layer in model] == [torch.nn.Linear] * 2
