"""Small models of transformers with random weights, and how to judge Rafter's forms of them."""

import copy

import torch
import transformers

_SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
# Each token takes every expert, so that rounding cannot change the choice.
_ROUTED = {"num_experts_per_tok": 4}
FAMILIES = {
    "llama": _SIZES,
    "mixtral": _SIZES | _ROUTED | {"num_local_experts": 4, "sliding_window": 5},
    "qwen3_moe": _SIZES | _ROUTED | {"num_experts": 4, "moe_intermediate_size": 32},
    "gpt_oss": _SIZES | _ROUTED | {"num_local_experts": 4, "sliding_window": 4},
    "gemma2": _SIZES | {"sliding_window": 4, "attn_logit_softcapping": 1.0},
    "gpt2": {"vocab_size": 96, "n_embd": 64, "n_layer": 2, "n_head": 4, "pad_token_id": 0}
    | {"bos_token_id": None, "eos_token_id": None},
}
RAFTER = {"attn_implementation": "rafter", "experts_implementation": "rafter"}


def small_model(family, device="cpu", **changes):
    """In BF16 with transformers' eager code. Biases and sinks are large enough to matter."""
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager", dtype=torch.bfloat16
    )
    for name, parameter in model.named_parameters():
        if "norm" not in name and "ln_" not in name:
            parameter.data.normal_(0, 1 if "sinks" in name else 0.1)
    return model.to(device).eval()


def on_rafter(model):
    twin = copy.deepcopy(model)
    twin.set_attn_implementation("rafter")
    if any(hasattr(module, "is_concatenated") for module in twin.modules()):
        twin.set_experts_implementation("rafter")
    return twin


def exact_form(model):
    return copy.deepcopy(model).float()


def assert_within_rounding(ours, stock, exact):
    """No token's logits are further from FP32's than twice the stock model's worst."""
    assert ours.shape == exact.shape
    assert (ours - exact).norm(dim=-1).max() <= 2 * (stock - exact).norm(dim=-1).max()


def assert_same_model(run, model, ours=None):
    """`run` takes a model and returns logits."""
    with torch.no_grad():
        forms = (on_rafter(model) if ours is None else ours, model, exact_form(model))
        assert_within_rounding(*map(run, forms))


def tokens(batch, length, device="cpu"):
    return torch.randint(1, _SIZES["vocab_size"], (batch, length), device=device)
