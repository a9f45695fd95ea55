import random

import numpy as np
import plain_moe
import pytest
import torch
from plain_moe import assert_experts

import rafter


def normal(device, *shape, dtype=torch.bfloat16, spread=1.0):
    return (spread * torch.randn(shape, device=device)).to(dtype)


def small_layer(device, count=4, hidden=64, width=32):
    return {
        "gate_up": normal(device, count, 2 * width, hidden, spread=hidden**-0.5),
        "down": normal(device, count, hidden, width, spread=width**-0.5),
    }


def random_routing(rng, device, count):
    options = {"score": rng.choice(["softmax", "sigmoid"]), "renormalize": rng.random() < 0.6}
    extras = [
        {"routed_scale": 2.5},
        {"selection_bias": normal(device, count, dtype=torch.float32, spread=0.1)},
        {"expert_scales": 1 + normal(device, count, spread=0.2)},
        {"groups": 4, "top_groups": 3} if count % 8 == 0 else {},
    ]
    for extra in extras:
        options |= extra if rng.random() < 0.4 else {}
    return options


def random_layer(rng, device, dtype, count, hidden, width):
    activation = rng.choice(["swiglu", "swiglu", "geglu", "clamped_swiglu", "relu2"])
    gated = activation != "relu2"
    layer = {
        "activation": activation,
        "interleaved": gated and rng.random() < 0.4,
        "weight_on_input": rng.random() < 0.2,
    }
    spread = 4 if activation == "clamped_swiglu" else 1  # So that some values are clamped.
    kinds = [("", (count,), width), ("shared_", (), 2 * width)]
    for prefix, stack, inner in kinds[: rng.randint(1, 2)]:
        for name, n, k in (("gate_up", inner * (1 + gated), hidden), ("down", hidden, inner)):
            weight = normal(device, *stack, n, k, dtype=dtype, spread=spread * k**-0.5)
            layer[prefix + name] = weight
            if rng.random() < 0.4:
                layer[f"{prefix}{name}_bias"] = normal(device, *stack, n, dtype=dtype)
    if "shared_down" in layer and rng.random() < 0.5:
        layer["shared_gate"] = normal(device, 1, hidden, dtype=dtype, spread=hidden**-0.5)
    return layer


def stored(layer, format):
    """The layer with its weights in `format`, and the same with their values."""
    given, values = dict(layer), dict(layer)
    for name in {"gate_up", "down", "shared_gate_up", "shared_down"} & layer.keys():
        if format == "transposed":
            given[name] = layer[name].mT.contiguous().mT
        elif format != "dense":
            format_name, _, granularity = format.partition(" ")
            given[name] = rafter.quantize(layer[name], format_name, granularity=granularity or None)
            values[name] = given[name].dequantize()
    return given, values


@pytest.mark.parametrize("seed", range(20))
def test_route(device, seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    count, top_k = rng.choice([(8, 2), (13, 1), (128, 8), (512, 22), (1024, 32)])
    logits = normal(device, *rng.choice([(), (33,), (2, 5)]), count, dtype=torch.float32)
    options = random_routing(rng, device, count)
    ids, weights = rafter.route(logits, top_k, **options)
    expected_ids, expected_weights = plain_moe.route(logits, top_k, **options)
    assert torch.equal(ids, expected_ids)
    torch.testing.assert_close(weights, expected_weights.float(), rtol=1e-5, atol=1e-8)


def test_route_into_other_dtypes(device):
    logits = normal(device, 8, 6).T
    out = torch.empty(6, 2, dtype=torch.int32, device=device), logits.new_empty(6, 2)
    ids, weights = rafter.route(logits, 2, out=out)
    assert ids is out[0] and weights is out[1]
    expected_ids, expected_weights = plain_moe.route(logits, 2)
    assert torch.equal(ids.long(), expected_ids)
    torch.testing.assert_close(weights, expected_weights.bfloat16())


@pytest.mark.parametrize(
    "format", ["dense", "transposed", "nvfp4", "mxfp4", "fp8 row", "fp8 tensor", "fp8 128x128"]
)
@pytest.mark.parametrize("seed", range(8))
def test_random_layers(target, format, seed):
    if format.startswith("fp8") and target.backend == "sm80":
        pytest.skip("FP8 needs sm90")
    torch.manual_seed(seed)
    rng, device = random.Random(f"{format}{seed}"), target.device
    dtype = rng.choice([torch.float16, torch.bfloat16])
    count, top_k = rng.choice([(3, 1), (8, 2), (16, 6)])
    hidden, width = (256, 128) if "128" in format else rng.choice([(128, 64), (160, 96)])
    tokens = rng.choice([(1,), (7,), (2, 9), (40 if device == "cpu" else 700,)])
    given, values = stored(random_layer(rng, device, dtype, count, hidden, width), format)
    x = seen = normal(device, *tokens, hidden, dtype=dtype)
    routing = random_routing(rng, device, count)
    router_options = {"router_bias": normal(device, count, dtype=torch.float32)}
    if rng.random() < 0.25:
        router_options["router_input"] = seen = normal(device, *tokens, 72, dtype=dtype)
    router = normal(device, count, seen.shape[-1], dtype=rng.choice([dtype, torch.float32])) / 8
    given["backend"] = target.backend

    out, ids, weights = rafter.moe(
        x, router, top_k=top_k, return_routing=True, **router_options, **routing, **given
    )
    logits = seen.double() @ router.double().T + router_options["router_bias"]
    expected_ids, expected_weights = plain_moe.route(logits, top_k, **routing)
    assert torch.equal(ids, expected_ids)
    torch.testing.assert_close(weights, expected_weights.float(), rtol=1e-4, atol=1e-6)
    fp8_block = {"fp8 row": 4096, "fp8 tensor": 4096, "fp8 128x128": 128}.get(format)
    for result in (out, rafter.experts(x, ids=ids.int(), weights=weights, **given)):
        assert_experts(result, x, ids, weights, fp8_block, **values)


def test_ids_out_of_range_are_skipped(target):
    layer, x = small_layer(target.device), normal(target.device, 3, 64)
    ids = torch.tensor([[0, -1], [-1, -1], [4, 2**32]], device=target.device)
    weights = torch.full((3, 2), torch.nan, device=target.device)
    weights[0, 0] = 0.5
    out = torch.full_like(x, torch.nan)
    assert (
        rafter.experts(x, ids=ids, weights=weights, out=out, backend=target.backend, **layer) is out
    )
    assert_experts(out, x, ids, weights, **layer)
    assert not out[1:].any()


def test_a_tokens_nan_stays_its_own(target):
    layer, x = small_layer(target.device, count=8), normal(target.device, 8, 64)
    layer |= {"router": normal(target.device, 8, 64), "top_k": 3, "backend": target.backend}
    clean = rafter.moe(x, **layer)
    x[5], x[6], x[7] = torch.nan, torch.inf, -torch.inf
    out, ids, _ = rafter.moe(x, return_routing=True, **layer)
    assert torch.equal(out[:5], clean[:5])
    assert all(len(set(row) & set(range(8))) == 3 for row in ids.tolist())


def test_the_weight_on_the_input(target):
    identity = torch.eye(64, dtype=torch.float16, device=target.device)
    ids = torch.zeros(1, 1, dtype=torch.int64, device=target.device)
    matrices = (identity.repeat(1, 2, 1), identity[None])
    out = rafter.experts(
        2 * identity[:1], *matrices, ids, ids + 0.5, weight_on_input=True, backend=target.backend
    )
    assert out[0, 0].item() == pytest.approx(0.7311, abs=1e-3)


@pytest.mark.parametrize("width", [704, 352, 176])
def test_widths_off_the_tile(target, width):
    hidden = 128 if target.device == "cpu" else 2816
    given, values = stored(small_layer(target.device, 4, hidden, width), "nvfp4")
    x = normal(target.device, 9, hidden)
    ids, weights = rafter.route(normal(target.device, 9, 4), 2)
    out = rafter.experts(x, ids=ids, weights=weights, backend=target.backend, **given)
    assert_experts(out, x, ids, weights, **values)


def test_views_and_no_tokens(target, copies):
    layer = small_layer(target.device)
    x = normal(target.device, 2, 5, 128)[..., 64:]
    ids, weights = (chosen[..., :2] for chosen in rafter.route(normal(target.device, 2, 5, 4), 3))
    options = layer | {"backend": target.backend}
    assert_experts(rafter.experts(x, ids=ids, weights=weights, **options), x, ids, weights, **layer)
    assert not copies
    x, ids, weights = x[:, 2:], ids[:, 2:], weights[:, 2:]
    assert_experts(rafter.experts(x, ids=ids, weights=weights, **options), x, ids, weights, **layer)
    assert rafter.moe(x[:0], x[0, :1].repeat(4, 1), top_k=2, **options).shape == (0, 3, 64)


def test_numpy():
    arguments = [t.half() for t in (normal("cpu", 5, 64), normal("cpu", 4, 64))]
    arguments += [weight.half() for weight in small_layer("cpu").values()]
    out = rafter.moe(*(tensor.numpy() for tensor in arguments), 2)
    assert isinstance(out, np.ndarray)
    assert (out == rafter.moe(*arguments, 2).numpy()).all()


@pytest.mark.gpu
def test_one_graph_serves_any_routing():
    layer = small_layer("cuda", 16, 256, 128) | {"router": normal("cuda", 16, 256), "top_k": 4}
    x = normal("cuda", 8, 256)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = rafter.moe(x, **layer)
    rafter.moe(normal("cuda", 8192, 256), **layer)
    canaries = [torch.full((2**size,), 7.0, device="cuda") for size in range(8, 24)]
    for tokens in (normal("cuda", 8, 256), normal("cuda", 1, 256)):
        x.copy_(tokens)
        graph.replay()
        assert torch.equal(out, rafter.moe(x, **layer))
    assert all((canary == 7).all() for canary in canaries)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"top_k": 0}, "top_k is 0"),
        ({"top_k": 5}, "top_k is 5"),
        ({"score": "tanh"}, "score is 'tanh'"),
        ({"activation": "silu"}, "activation is 'silu'"),
        ({"routed_scale": 0}, "routed_scale is 0"),
        ({"groups": 3, "top_groups": 1}, "groups"),
        ({"router": normal("cpu", 5, 64)}, "router"),
        ({"down": normal("cpu", 4, 32, 64)}, "down|gate_up"),
        ({"shared_gate_up": normal("cpu", 64, 64)}, "shared_down"),
        ({"shared_gate": normal("cpu", 64)}, "shared_gate"),
        ({"router_input": normal("cpu", 3, 2, 64)}, r"router_input has shape \[3, 2, 64\]"),
    ],
)
def test_a_refused_call_writes_nothing(change, words):
    x = normal("cpu", 2, 3, 64)
    out = torch.ones_like(x)
    call = small_layer("cpu") | {"x": x, "router": normal("cpu", 4, 64), "top_k": 2, "out": out}
    with pytest.raises((ValueError, TypeError), match=words):
        rafter.moe(**(call | change))
    assert (out == 1).all()
