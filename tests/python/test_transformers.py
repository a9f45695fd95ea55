"""attn_implementation="rafter" and experts_implementation="rafter" against the stock models."""

import pytest
import torch
import transformers
from recorder import Recorder
from small_models import (
    FAMILIES,
    RAFTER,
    assert_same_model,
    assert_within_rounding,
    exact_form,
    on_rafter,
    small_model,
    tokens,
)
from transformers.integrations.moe import use_experts_implementation

import rafter.transformers  # noqa: F401

PADDINGS = {
    "none": ["111111111", "111111111", "111111111"],
    "left": ["111111111", "000111111", "000000001"],
    "right": ["111111111", "111111000", "100000000"],
    "both": ["011111110", "001111000", "111111111"],
    "gaps": ["110011111", "010101011", "111111111"],
}


def padding(name, device):
    return torch.tensor([list(map(int, row)) for row in PADDINGS[name]], device=device)


def cache_for(model, kind, length):
    if kind == "static":
        return transformers.StaticCache(model.config, max_cache_len=length + 3)
    return transformers.DynamicCache(config=model.config)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("sides", ["none", "left", "right", "both"])
def test_padded_batches(device, family, sides):
    ids, mask = tokens(3, 9, device), padding(sides, device)
    assert_same_model(
        lambda model: model(ids, attention_mask=mask).logits[mask.bool()],
        small_model(family, device),
    )


@pytest.mark.parametrize(
    ("family", "sides"),
    [("llama", "gaps"), ("llama", "right"), ("mixtral", "left"), ("gpt_oss", "left")],
)
@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_a_cache_filled_in_steps(device, family, sides, kind):
    ids, mask = tokens(3, 9, device), padding(sides, device)

    def run(model):
        cache = cache_for(model, kind, 9)
        steps = [
            model(ids[:, start:end], attention_mask=mask[:, :end], past_key_values=cache).logits
            for start, end in [(0, 3), (3, 4), (4, 7), (7, 8), (8, 9)]
        ]
        return torch.cat(steps, 1)[mask.bool()]

    assert_same_model(run, small_model(family, device))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss", "gpt2"])
@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_generate(device, family, kind):
    """Each step's logits are those that the stock model gives for the same tokens."""
    model, ids, mask = small_model(family, device), tokens(3, 9, device), padding("left", device)
    result = on_rafter(model).generate(
        ids,
        attention_mask=mask,
        max_new_tokens=5,
        cache_implementation=kind,
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    mask = torch.nn.functional.pad(mask, (0, 4), value=1)
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    with torch.no_grad():
        expected = [
            form(result.sequences[:, :-1], **inputs).logits[:, -5:]
            for form in (model, exact_form(model))
        ]
    assert_within_rounding(torch.stack(result.logits, 1), *expected)


def test_a_flattened_batch(device):
    """As DataCollatorWithFlattening makes it, and with the cache that a model makes by default."""
    model, ids = small_model("llama", device), tokens(1, 9, device)
    offsets = torch.tensor([0, 4, 9], dtype=torch.int32, device=device)
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]], device=device)
    with torch.no_grad():
        ours = on_rafter(model)(
            ids, position_ids=positions, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets
        )
        expected = [
            torch.cat([form(part).logits for part in ids.split([4, 5], dim=1)], dim=1)
            for form in (model, exact_form(model))
        ]
    assert_within_rounding(ours.logits, *expected)


def test_a_window_counts_real_tokens_across_a_gap(device):
    model, ids = small_model("mixtral", device), tokens(3, 9, device)
    mask = padding("gaps", device)
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    rows = [row[real.bool()][None] for row, real in zip(ids, mask, strict=True)]
    with torch.no_grad():
        ours = on_rafter(model)(ids, **inputs).logits[mask.bool()]
        expected = [
            torch.cat([form(row).logits[0] for row in rows]) for form in (model, exact_form(model))
        ]
    assert_within_rounding(ours, *expected)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_sequences_packed_in_a_row(device, family):
    ids = tokens(2, 9, device)
    positions = torch.tensor([[0, 1, 0, 1, 2, 3, 4, 5, 6], [0, 1, 2, 3, 0, 0, 1, 2, 3]])
    assert_same_model(
        lambda model: model(ids, position_ids=positions.to(device), use_cache=False).logits,
        small_model(family, device),
    )


@pytest.mark.parametrize("sides", PADDINGS)
@pytest.mark.parametrize("family", ["bert", "bart"])
def test_encoders_and_cross_attention(device, family, sides):
    sizes = {"vocab_size": 96, "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1}
    sizes |= {"decoder_attention_heads": 4, "decoder_layers": 1, "initializer_range": 0.1}
    sizes |= {"intermediate_size": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = transformers.AutoConfig.for_model(family, **sizes, init_std=0.1)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    ids, mask = tokens(3, 9, device), padding(sides, device)
    assert_same_model(
        lambda model: model(ids, attention_mask=mask).last_hidden_state[mask.bool()],
        model.to(device, torch.bfloat16).eval(),
    )


def test_the_edge_of_a_sliding_window(device):
    """With equal scores and V[j] = j, row 7 of a window of 4 is the mean of 4 to 7."""
    values = torch.arange(8.0, device=device).view(1, 1, 8, 1).repeat(1, 1, 1, 16).bfloat16()
    config = transformers.MistralConfig(sliding_window=4, attn_implementation="rafter")
    mask = transformers.masking_utils.create_sliding_window_causal_mask(
        config, values[0], None, None
    )
    attend = transformers.AttentionInterface()["rafter"]
    for described in (mask, None):
        out, _ = attend(torch.nn.Module(), 0 * values, values, values, described, sliding_window=4)
        assert out[0, 7].eq(5.5).all()


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_sparse_routing(device, family):
    """All forms take the experts the FP32 form chose, since rounding could swap a near tie."""
    model, ids = small_model(family, device, num_experts_per_tok=2), tokens(2, 9, device)
    forms, choices, logits = [exact_form(model), model, on_rafter(model)], {}, []
    for form in forms:
        for index, layer in enumerate(form.model.layers):

            def pin(_module, arguments, index=index):
                chosen, weights = choices.setdefault(index, arguments[1:])
                return arguments[0], chosen, weights.to(arguments[2].dtype)

            layer.mlp.experts.register_forward_pre_hook(pin)
        with torch.no_grad():
            logits.insert(0, form(ids).logits)
    assert_within_rounding(*logits)


@pytest.mark.parametrize("gate", ["swiglu", "geglu", "relu2", "ungated", "its own", "interleaved"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_the_attributes_of_experts_are_honoured(device, gate, transposed, bias):
    gated = gate not in ("relu2", "ungated")
    function = {"geglu": "gelu_pytorch_tanh", "relu2": "relu2"}.get(gate, "silu")

    class Layer(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 3, transformers.activations.ACT2FN[function]
            first = ("gate_up_proj", 64, 48) if gated else ("up_proj", 32, 48)
            for name, rows, columns in (first, ("down_proj", 48, 32)):
                shape = (3, columns, rows) if transposed else (3, rows, columns)
                setattr(self, name, torch.nn.Parameter(torch.randn(shape) / 6))
                if bias:
                    setattr(self, name + "_bias", torch.nn.Parameter(torch.randn(3, rows)))

    if gate == "its own":
        Layer._apply_gate = lambda _, rows: rows[..., :32].tanh() * rows[..., 32:]
    if gate == "interleaved":
        Layer._apply_gate = lambda _, rows: rows[..., ::2].sigmoid() * rows[..., 1::2]
    use_experts_implementation(
        Layer,
        is_concatenated=gate != "interleaved",
        is_transposed=transposed,
        has_bias=bias,
        has_gate=gated,
    )
    layer = Layer(transformers.PreTrainedConfig()).to(device, torch.bfloat16)
    x, weights = (torch.randn(20, size, device=device).bfloat16() for size in (48, 2))
    ids = torch.randint(0, 4, (20, 2), device=device)  # 3 is to be skipped.

    def run(implementation, dtype, ids, weights):
        layer.config._experts_implementation = implementation
        with torch.no_grad():
            return layer.to(dtype)(x.to(dtype), ids, weights.to(dtype))

    plain = ids.clamp(max=2), weights * (ids < 3)
    assert_within_rounding(
        run("rafter", torch.bfloat16, ids, weights),
        run("batched_mm", torch.bfloat16, *plain),
        run("batched_mm", torch.float32, *plain),
    )


def test_one_line_of_from_pretrained(tmp_path):
    model, ids = small_model("qwen3_moe"), tokens(1, 9)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **RAFTER)
    with torch.no_grad(), Recorder() as recorder:
        loaded(ids)
    names = [operator.name() for operator, _ in recorder.calls]
    assert names == 2 * ["rafter::attention", "rafter::experts"]
    assert_same_model(lambda form: form(ids).logits, model, loaded)


def test_autocast(device):
    model, ids = small_model("mixtral", device), tokens(2, 9, device)
    wide = on_rafter(model).float()
    with pytest.raises(ValueError, match=r"torch\.float32, and Rafter computes in 16 bits"):
        wide(ids)
    wide.forward = torch.autocast(device, torch.bfloat16)(wide.forward)
    assert_same_model(lambda form: form(ids).logits, model, wide)


@pytest.mark.parametrize(("family", "sides"), [("gpt_oss", "left"), ("qwen3_moe", None)])
def test_one_compiled_graph(device, family, sides):
    torch.compiler.reset()
    model, ids = small_model(family, device, num_hidden_layers=1), tokens(3, 9, device)
    mask = padding(sides or "none", device)
    inputs = {"attention_mask": mask if sides else None, "use_cache": False}
    backend = "aot_eager" if device == "cpu" else "inductor"
    compiled = torch.compile(on_rafter(model), fullgraph=True, backend=backend)
    assert_same_model(lambda form: form(ids, **inputs).logits[mask.bool()], model, compiled)


@pytest.mark.gpu
def test_generate_compiles_its_steps():
    torch.compiler.reset()
    model = on_rafter(small_model("qwen3_moe", "cuda", num_hidden_layers=1))
    inputs = {"input_ids": tokens(3, 9, "cuda"), "attention_mask": padding("left", "cuda")}
    inputs |= {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 5}
    inputs |= {"cache_implementation": "static", "sequence_bias": [[[7], 100.0]]}
    eager = model.generate(**inputs, disable_compile=True)
    compiled = model.generate(**inputs, compile_config=transformers.CompileConfig(fullgraph=True))
    torch.testing.assert_close(compiled.logits, eager.logits, atol=0.06, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("sides", [None, "left"])
def test_one_cuda_graph_serves_every_step(sides):
    model, ids = small_model("qwen3_moe", "cuda"), tokens(3, 12, "cuda")
    mask = torch.nn.functional.pad(padding("left", "cuda"), (0, 3), value=1) if sides else None
    ours, step = on_rafter(model), ids[:, 9:10].clone()
    inputs = {"attention_mask": mask, "past_key_values": cache_for(ours, "static", 12)}
    graph, steps = torch.cuda.CUDAGraph(), []
    with torch.no_grad():
        ours(ids[:, :9], **inputs)
        with torch.cuda.graph(graph):
            logits = ours(step, **inputs).logits
        for position in range(9, 12):
            step.copy_(ids[:, position, None])
            graph.replay()
            steps.append(logits.clone())
        expected = [
            form(ids, attention_mask=mask).logits[:, 9:] for form in (model, exact_form(model))
        ]
    assert_within_rounding(torch.cat(steps, 1), *expected)


@pytest.mark.gpu
def test_a_cuda_graph_serves_any_packing():
    model, ids = small_model("llama", "cuda"), tokens(1, 9, "cuda")
    inputs = {"position_ids": torch.arange(9, device="cuda")[None], "use_cache": False}
    ours, graph = on_rafter(model), torch.cuda.CUDAGraph()
    with torch.no_grad():
        ours(ids, **inputs)
        with torch.cuda.graph(graph):
            logits = ours(ids, **inputs).logits
        inputs["position_ids"] %= 4
        graph.replay()
        expected = [form(ids, **inputs).logits for form in (model, exact_form(model))]
    assert_within_rounding(logits, *expected)


def test_what_cannot_be_computed_is_refused():
    model, ids = on_rafter(small_model("llama", attention_dropout=0.1)), tokens(1, 9)
    with pytest.raises(NotImplementedError, match=r"no mask of shape \[1, 1, 9, 9\]"):
        model(ids, attention_mask=torch.ones(1, 1, 9, 9, dtype=torch.bool))
    with pytest.raises(NotImplementedError, match="no dropout"):
        model.train()(ids)
    masks, embeddings = transformers.masking_utils, torch.zeros(1, 9, 8)
    with pytest.raises(NotImplementedError, match="causal in part only"):
        image = torch.tensor([[-1, -1, 0, 0, 0, -1, -1, -1, -1]])
        masks.create_causal_mask(model.config, embeddings, None, None, block_sequence_ids=image)
    model.config.attention_chunk_size = 4
    with pytest.raises(NotImplementedError, match="no chunked attention"):
        masks.create_chunked_causal_mask(model.config, embeddings, None, None)


@pytest.mark.parametrize(
    ("family", "sizes", "error", "message"),
    [
        ("bloom", {}, NotImplementedError, "works on the attention mask itself"),
        ("doge", {}, AttributeError, "works on the attention mask itself"),
        (
            "deepseek_v4",
            {"layer_types": ["compressed_sparse_attention"], "head_dim": 64, "n_routed_experts": 8},
            NotImplementedError,
            "11 keys under a mask for 9",
        ),
    ],
)
def test_a_model_with_its_own_kind_of_mask_is_refused(family, sizes, error, message):
    sizes = sizes | {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(family, **sizes, pad_token_id=0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="rafter", dtype=torch.bfloat16
    )
    with pytest.raises(error, match=message):
        model(tokens(1, 9))
