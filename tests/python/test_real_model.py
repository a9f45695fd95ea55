"""SmolLM2-135M with its real weights, which are downloaded. $RAFTER_TEST_MODEL names another."""

import copy
import os
from pathlib import Path

import pytest
import torch
import transformers
from small_models import assert_same_model, assert_within_rounding, exact_form, on_rafter

import rafter.transformers  # noqa: F401
from rafter.nn import quantize_model

MODEL = os.environ.get("RAFTER_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M")
TEXT = (Path(__file__).parent / "data" / "opticks.txt").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def pretrained():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            MODEL, dtype=torch.bfloat16, attn_implementation="eager"
        )
    except (OSError, ValueError) as error:
        pytest.skip(f"{MODEL} cannot be had: {str(error).splitlines()[0]}")
    return model, torch.tensor(tokenizer(TEXT).input_ids)


def test_the_stock_models_logits(device, pretrained):
    model, length = copy.deepcopy(pretrained[0]).to(device), 32 if device == "cpu" else 700
    ids = pretrained[1][: 2 * length].view(2, length).to(device)
    mask = torch.ones_like(ids)
    mask[1, :11] = 0
    assert_same_model(lambda form: form(ids, attention_mask=mask).logits[mask.bool()], model)


def test_nvfp4_weights_give_the_logits_of_their_values(device, pretrained):
    stock = copy.deepcopy(pretrained[0]).to(device)
    ids = pretrained[1][None, : 8 if device == "cpu" else 700].to(device)
    if device == "cpu":
        del stock.model.layers[4:]  # The reference's products are slow.
    model, exact = on_rafter(stock), exact_form(stock)
    for layer in quantize_model(model).layers:
        assert 0.08 < layer.weight_error < 0.11
        values = model.get_submodule(layer.name).quantized_weight.dequantize()
        for form in (stock, exact):
            form.get_submodule(layer.name).weight.data.copy_(values)
    with torch.no_grad():
        assert_within_rounding(*(form(ids).logits for form in (model, stock, exact)))
