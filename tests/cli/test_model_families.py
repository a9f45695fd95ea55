"""Each family's parameters, against the model that transformers builds from the same config."""

import json
from pathlib import Path

import pytest
from command import report

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TABLE = Path(__file__).parents[2] / "data/model_families.json"
if not TABLE.is_file():
    pytest.skip("the list of families is in the source tree only", allow_module_level=True)
FAMILIES = json.loads(TABLE.read_text())["families"]
# Their code is not in transformers, or builds the language model only within a larger one.
NOT_BUILT = {"kimi_k2", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"}
PARTLY_COUNTED = {"deepseek_v32", "falcon_h1", "falcon_mamba", "glm_moe_dsa", "jamba", "mamba"}
# Where transformers' defaults make no model, or one that is refused.
SETTINGS = {
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 16, "n_shared_experts": 2, "num_experts_per_tok": 2},
    "gemma4": {"hidden_size_per_layer_input": 0},
    "hunyuan_v1_dense": {"head_dim": 128},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 16, "top_k_experts": 2}
VARIANTS = [
    ("cohere", {"use_qk_norm": True}),
    ("ernie4_5_moe", {"moe_layer_interval": 2, "moe_layer_end_index": 3}),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 1}),
    ("falcon", {"new_decoder_architecture": True, "num_ln_in_parallel_attn": 1}),
    ("falcon", {"multi_query": False, "parallel_attn": False, "bias": True}),
    ("gemma4", {"attention_k_eq_v": True, "num_global_key_value_heads": 2}),
    ("gemma4", GEMMA4_EXPERTS | {"moe_intermediate_size": 704}),
    ("glm4_moe", {"use_qk_norm": True, "attention_bias": True, "head_dim": 128}),
    ("phimoe", {"attention_bias": True, "lm_head_bias": True}),
    ("stablelm", {"use_parallel_residual": True, "qk_layernorm": True, "use_qkv_bias": True}),
]


@pytest.mark.parametrize(
    ("family", "settings"),
    [(name, {}) for name in FAMILIES if name not in NOT_BUILT] + VARIANTS,
    ids=str,
)
def test_parameters_are_those_of_transformers(family, settings):
    name = f"{family}_text" if f"{family}_text" in transformers.CONFIG_MAPPING else family
    settings = SETTINGS.get(family, {}) | settings
    config = transformers.CONFIG_MAPPING[name](num_hidden_layers=6, **settings)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    # A router's selection bias and xIELU's two constants are parameters in some families only.
    built = sum(
        weight.numel()
        for key, weight in model.named_parameters()
        if "correction_bias" not in key and "act_fn" not in key
    )
    saved = json.loads(config.to_json_string())
    forms = [saved]
    if family == "gemma4":  # Its published configs are older than per_layer_config.
        forms.append(saved | settings | {"per_layer_config": None})
    for form in forms:
        document = report("predict", "--model", "-", input=json.dumps(form))
        assert document["all_weights_counted"] == (family not in PARTLY_COUNTED)
        if family in PARTLY_COUNTED:
            assert document["parameters"] < built
        else:
            assert document["parameters"] == built
