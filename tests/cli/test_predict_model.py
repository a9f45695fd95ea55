import json
from pathlib import Path

import pytest
from command import refusal, report, run

CONFIGS = Path(__file__).parents[3] / "shared/data/configs"

# The parameters are those that transformers 5 builds for each language model.
REAL_MODELS = {
    "deepseek-v2-lite": (15_706_484_224, 31.41, 31_104),
    "deepseek-v3": (671_026_404_352, 673.2, 70_272),
    "gemma-3-27b": (27_009_346_304, 54.02, 507_904),
    "gpt-oss-120b": (116_829_156_672, 65.25, 73_728),
    "llama-3.1-8b": (8_030_261_248, 16.06, 131_072),
    "llama-4-maverick": (400_711_848_960, 801.4, 196_608),
    "mixtral-8x7b": (46_702_792_704, 93.41, 131_072),
    "nemotron-3-super-nvfp4": (120_668_687_360, 69.54, 8_192),
    "qwen3-235b-a22b-nvfp4": (235_093_634_560, 134.1, 192_512),
    "qwen3-30b-a3b": (30_532_122_624, 61.06, 98_304),
    "qwen3-32b": (32_762_123_264, 65.52, 262_144),
    "qwen3.6-35b-a3b-nvfp4": (34_660_610_688, 20.82, 20_480),
}

DENSE = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
}
SPARSE = DENSE | {"model_type": "mixtral", "num_local_experts": 16, "num_experts_per_tok": 2}
UNKNOWN = DENSE | {"model_type": "novel", "hidden_act": "silu", "tie_word_embeddings": False}
ATTENTION, MLP = 12 * 1024 * (2048 + 512), 12 * 3 * 1024 * 4096
REST = 2 * 32000 * 1024 + 25 * 1024
KV_BYTES = 12 * 2 * 4 * 64 * 2


@pytest.fixture
def predict(tmp_path):
    def predict(config, options="", beside=None):
        (tmp_path / "config.json").write_text(json.dumps(config))
        if beside:
            (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": beside}))
        return report("predict", "--model", tmp_path, *options.split())

    return predict


def calls(document):
    return {row["operator"]: row["calls"] for row in document["operators"]}


@pytest.mark.parametrize("name", REAL_MODELS)
def test_real_models(name):
    if not CONFIGS.is_dir():
        pytest.skip("the published configs are not beside the project")
    document = report("predict", "--model", CONFIGS / name, "--gpu", "h100,b200")
    parameters, gigabytes, kv_bytes = REAL_MODELS[name]
    assert (document["parameters"], document["kv_bytes_per_token"]) == (parameters, kv_bytes)
    assert document["weight_bytes"] / 1e9 == pytest.approx(gigabytes, rel=1e-3)
    assert bool(document["unpriced"]) == name.startswith(("nemotron", "qwen3.6"))


def test_a_dense_model_by_hand(predict):
    document = predict(DENSE, "--batch 8 --context 1000")
    assert document["parameters"] == ATTENTION + MLP + REST == document["weight_bytes"] / 2
    assert document["kv_bytes_per_token"] == KV_BYTES
    (row,) = document["results"]
    assert row["cache_gb"] == pytest.approx(8000 * KV_BYTES / 1e9)
    room = 0.9 * 80 * 2**30 - document["weight_bytes"]
    assert (row["fits"], row["most_sequences"]) == (True, room // (1000 * KV_BYTES))
    for phase in ("prefill_ms", "decode_ms"):
        assert row[phase] == pytest.approx(sum(op[phase] for op in document["operators"]), 1e-5)
    (up,) = (op for op in document["operators"] if op["operator"] == "MLP up")
    (gemm,) = report("predict", "--m=8000", "--n=8192", "--k=1024")["results"]
    assert up["prefill_ms"] == pytest.approx(12 * gemm["predicted_us"] / 1e3, 1e-5)


def test_a_cache_that_is_too_large_does_not_fit(predict):
    small, large = predict(DENSE, "--gpu h100,h200 --batch 2000")["results"]
    assert (small["fits"], large["fits"]) == (False, True)
    assert f"the largest batch is {small['most_sequences']}" in small["advice"]
    assert predict(DENSE, "--batch 2000 --kv-dtype fp8")["results"][0]["fits"]


def test_windows_shrink_the_cache_but_not_its_bytes_for_a_token(predict):
    text = DENSE | {"model_type": "gemma3_text", "head_dim": 64, "sliding_window": 100}
    del text["vocab_size"]
    document = predict({"model_type": "gemma3", "text_config": text}, "--context 1000")
    assert (calls(document)["sliding attention"], calls(document)["attention"]) == (10, 2)
    assert document["kv_bytes_per_token"] == KV_BYTES
    assert document["results"][0]["cache_gb"] == pytest.approx(3000 * KV_BYTES / 12 / 1e9)
    assert document["parameters"] == ATTENTION + MLP + 262208 * 1024 + 49 * 1024 + 24 * 64
    switched_off = DENSE | {"sliding_window": 100, "use_sliding_window": False}
    assert "sliding attention" not in calls(predict(switched_off))


def test_latent_attention_caches_its_latent_on_every_gpu(predict):
    latent = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
    document = predict(DENSE | latent | {"v_head_dim": 128}, "--tp 1,4")
    assert document["kv_bytes_per_token"] == 12 * 576 * 2
    assert len({row["cache_gb"] for row in document["results"]}) == 1


@pytest.mark.parametrize(
    ("settings", "layers"),
    [
        ({"first_k_dense_replace": 3}, 9),
        ({"first_k_dense_replace": 1, "moe_layer_freq": 2}, 5),
        ({"decoder_sparse_step": 3, "mlp_only_layers": [2]}, 3),
        ({"interleave_moe_layer_step": 2}, 6),
    ],
)
def test_which_layers_have_experts(predict, settings, layers):
    found = calls(predict(SPARSE | settings))
    assert (found["router and experts"], found["MLP down"]) == (layers, 12 - layers)


@pytest.mark.parametrize(
    ("beside", "attention_bytes", "mlp_bytes"),
    [
        ({"quant_algo": "NVFP4"}, 9 / 16, 9 / 16),
        ({"quant_algo": "FP8", "exclude_modules": ["model.layers.*.self_attn"]}, 2, 1),
        ({"quant_algo": "FP8", "exclude_modules": [r"re:.*\d+\.mlp\..*", "lm_head"]}, 1, 2),
        ({"quant_algo": "FP8", "exclude_modules": ["mtp*", "mtp.layers.0"]}, 1, 1),
        ({"quant_algo": None, "kv_cache_quant_algo": "FP8"}, 2, 2),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {
                    f"model.layers.{i}.mlp": {"quant_algo": "W4A16_NVFP4"} for i in range(12)
                },
            },
            2,
            9 / 16,
        ),
    ],
)
def test_formats_from_the_file_beside_the_config(predict, beside, attention_bytes, mlp_bytes):
    document = predict(DENSE, beside=beside)
    assert document["weight_bytes"] == ATTENTION * attention_bytes + MLP * mlp_bytes + 2 * REST
    assert document["kv_bytes_per_token"] == KV_BYTES
    assert predict(DENSE, "--dtype fp8")["weight_bytes"] == ATTENTION + MLP + 2 * REST


def test_integer_weights_are_counted_but_not_priced(predict):
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128}
    document = predict(DENSE | {"quantization_config": awq})
    assert document["weight_bytes"] == (ATTENTION + MLP) * (0.5 + 2.5 / 128) + 2 * REST
    assert "int4" in document["unpriced"][0]["reason"]


def test_an_unknown_layer_is_named_and_not_priced_as_attention(predict, tmp_path):
    document = predict(DENSE | {"layer_types": ["hyena", "hyena", "full_attention"] * 4})
    assert [(row["operator"], row["calls"]) for row in document["unpriced"]] == [("hyena", 8)]
    assert (calls(document)["attention"], document["kv_bytes_per_token"]) == (4, KV_BYTES / 3)
    table = run("predict", "--model", tmp_path / "config.json").stdout
    assert "Not priced: hyena, 8 times" in table
    assert "12 layers, at least 0.227 billion parameters" in table
    (row,) = document["results"]
    assert (row["bound"], row["all_weights_counted"], row["fits"]) == ("at least", False, None)


def test_an_unknown_family_is_read_if_it_leaves_no_doubt(predict):
    unnamed = {key: value for key, value in DENSE.items() if key != "model_type"}
    for config in (unnamed, UNKNOWN | {"rms_norm_eps": 1e-5, "eos_token_id": [1, 2]}):
        document = predict(config)
        assert document["parameters"] == ATTENTION + MLP + REST
        assert "not a known family" in " ".join(document["notes"])


def test_parallel_blocks_share_a_norm_and_an_all_reduce(predict):
    found = calls(predict(DENSE | {"model_type": "cohere"}, "--tp 2"))
    assert (found["norm and residual"], found["all-reduce"]) == (13, 12)


def test_parallelism_cuts_what_it_should(predict):
    whole, two, eight = predict(DENSE, "--tp 1,2,8")["results"]
    assert two["weights_gb"] == pytest.approx(whole["weights_gb"] / 2, 1e-3)
    assert [whole["cache_gb"] / row["cache_gb"] for row in (two, eight)] == pytest.approx([2, 4])
    assert calls(predict(DENSE, "--tp 2"))["all-reduce"] == 24
    staged = predict(DENSE, "--pp 3")
    assert staged["results"][0]["cache_gb"] == pytest.approx(whole["cache_gb"] / 3)
    assert calls(staged)["pipeline handover"] == 2
    (spread,) = predict(SPARSE, "--ep 4 --batch 4")["results"]
    assert spread["weights_gb"] == pytest.approx(2 * (ATTENTION + 4 * MLP + REST) / 1e9, 1e-3)
    assert (spread["gpus"], spread["cache_gb"]) == (4, whole["cache_gb"])


def test_a_config_as_python_and_windows_write_it(predict, tmp_path):
    config = DENSE | {"limits": [float("inf"), -float("inf"), float("nan")], "name": 'NaN \\"['}
    (tmp_path / "saved.json").write_text(json.dumps(config, indent=2), "utf-16", newline="\r\n")
    assert (
        report("predict", "--model", tmp_path / "saved.json")["results"]
        == predict(DENSE)["results"]
    )


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ('{"hidden_size": 1,\n "a": }', "", "line 2, column 7: bad JSON"),
        ('{"hidden_size": 1, "hidden_size": 2}', "", "duplicate object key"),
        ("[1]", "", "must hold an object"),
        ("[" * 100_000, "", "nested 64 deep"),
        (" " * (9 << 20) + "{}", "", "larger than 8 MiB"),
        ("{}", "", "hidden_size is missing"),
        (DENSE | {"hidden_size": -4}, "", "hidden_size is -4; it must be a whole number from 1"),
        (DENSE | {"num_hidden_layers": 1e9}, "", "from 1 to 1024"),
        (DENSE | {"num_key_value_heads": 5}, "", "a divisor of the 16 heads"),
        (DENSE | {"layer_types": ["full_attention"]}, "", "the number of layers that the config"),
        (SPARSE | {"num_experts_per_tok": 17}, "", "from 1 to 16"),
        (DENSE | {"quantization_config": {"quant_method": "magic"}}, "", "give --dtype"),
        (UNKNOWN | {"parallel_attn": True}, "", "may change its size: parallel_attn"),
        (UNKNOWN | {"hidden_act": "gelu"}, "", "whether its MLP has a gate"),
        (UNKNOWN | {"tie_word_embeddings": None}, "", "whether the head is tied"),
        (UNKNOWN | {"num_experts": 8, "num_experts_per_tok": 2}, "", "has shared experts"),
        (UNKNOWN | {"intermediate_size": None}, "", '"novel" is not a known family'),
        (DENSE | {"num_kv_shared_layers": 2}, "", "has num_kv_shared_layers"),
        (DENSE | {"word_embed_proj_dim": 512}, "", "has word_embed_proj_dim"),
        (DENSE | {"per_layer_config": {"01": {"skip": ["mlp"]}}}, "", "per_layer_config is"),
        (DENSE, "--tp 3", "must divide the 16 heads"),
        (DENSE, "--ep 2", "has no experts"),
        (DENSE, "--pp 13", "at most the 12 layers"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_refusals(tmp_path, text, options, words):
    (tmp_path / "config.json").write_text(text if isinstance(text, str) else json.dumps(text))
    assert words in refusal("predict", "--model", tmp_path, *options.split())
