"""The MoE layer's gradients against float64 autograd, within twice the error of plain PyTorch."""

import random
from functools import partial

import plain_moe
import pytest
import torch
from plain_gradients import assert_gradients, gradients_of, tracked
from test_moe import normal, random_layer, random_routing, small_layer, stored
from torch.utils.checkpoint import checkpoint

import rafter


def plain_route(logits, ids, dtype, score="softmax", renormalize=True, routed_scale=1.0, **options):
    logits = logits.to(torch.promote_types(dtype, torch.float32))
    weights = (logits.softmax(-1) if score == "softmax" else logits.sigmoid()).gather(-1, ids)
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    if "expert_scales" in options:
        weights = weights * options["expert_scales"][ids]
    return weights * routed_scale


def plain_experts(x, ids, weights, dtype, **layer):
    flat = (tensor.flatten(0, -2) for tensor in (x, ids, weights))
    return plain_moe.experts(*flat, dtype, **layer).view(x.shape)


def plain_layer(x, router, ids, dtype, router_bias=None, router_input=None, **options):
    logits = (x if router_input is None else router_input).to(dtype) @ router.to(dtype).T
    if router_bias is not None:
        logits = logits + router_bias.to(dtype)
    weights = plain_route(logits, ids, dtype, **options)
    return plain_experts(x, ids, weights, dtype, **options), weights


def assert_experts_gradients(given, backend, d_out=None, values=None, names=None):
    d_out = torch.randn_like(given["x"]) if d_out is None else d_out
    call = partial(rafter.experts, backend=backend)
    gradients = gradients_of(call, given, names or tracked(given), d_out)
    assert_gradients(gradients, plain_experts, values or given, d_out, d_out.dtype)
    return gradients


def routed(device, tokens, count=4, top_k=2, hidden=64, width=32):
    ids, weights = rafter.route(normal(device, tokens, count), top_k)
    choices = {"x": normal(device, tokens, hidden), "ids": ids, "weights": weights}
    return small_layer(device, count, hidden, width) | choices


@pytest.mark.parametrize("seed", range(12))
def test_route(device, seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    count, top_k = rng.choice([(8, 2), (13, 1), (128, 8), (1024, 32)])
    logits = normal(device, *rng.choice([(), (33,), (2, 5)]), count, dtype=torch.float32)
    given = random_routing(rng, device, count) | {"logits": logits, "top_k": top_k}
    ids, weights = rafter.route(**given)
    d_weights = torch.randn_like(weights)
    gradients = gradients_of(lambda **g: rafter.route(**g)[1], given, tracked(given), d_weights)
    assert_gradients(gradients, plain_route, given | {"ids": ids}, d_weights, torch.float32)


@pytest.mark.parametrize("format", ["dense", "transposed", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("seed", range(12))
def test_random_layers(target, format, seed):
    torch.manual_seed(seed)
    rng, device = random.Random(f"{format}{seed}"), target.device
    dtype = rng.choice([torch.float16, torch.bfloat16])
    count, top_k = rng.choice([(3, 1), (8, 2), (16, 6)])
    hidden, width = rng.choice([(128, 64), (160, 96), (64, 32) if device == "cpu" else (416, 352)])
    tokens = rng.choice([(19,), (2, 9), (40 if device == "cpu" else 700,)])
    dense = random_layer(rng, device, dtype, count, hidden, width)
    if format == "nvfp4" and dense["activation"] == "clamped_swiglu":
        format = "mxfp4"  # Plain code rounds NVFP4's values, and so clamps other elements.
    given, values = stored(dense, format)
    rest = {"x": normal(device, *tokens, hidden, dtype=dtype), "top_k": top_k}
    rest |= random_routing(rng, device, count)
    rest["router_bias"] = normal(device, count, dtype=torch.float32)
    if rng.random() < 0.25:
        rest["router_input"] = normal(device, *tokens, 72, dtype=dtype)
    seen = rest.get("router_input", rest["x"]).shape[-1]
    rest["router"] = normal(device, count, seen, dtype=rng.choice([dtype, torch.float32])) / 8

    layer = partial(rafter.moe, return_routing=True, backend=target.backend)
    out, ids, weights = layer(**given, **rest)
    d_results = torch.randn_like(out), torch.randn_like(weights)
    names = tracked(given | rest)
    gradients = gradients_of(lambda **g: layer(**g)[::2], given | rest, names, d_results)
    assert_gradients(gradients, plain_layer, values | rest | {"ids": ids}, d_results, dtype)

    choices = {"x": rest["x"], "ids": ids.int(), "weights": weights}
    assert_experts_gradients(given | choices, target.backend, values=values | choices)


@pytest.mark.parametrize("name", ["x", "gate_up", "down", "weights"])
@pytest.mark.parametrize("on_input", [False, True])
def test_one_gradient_alone(target, name, on_input):
    given = routed(target.device, 50) | {"weight_on_input": on_input}
    assert_experts_gradients(given, target.backend, names=[name])


def test_experts_without_tokens_get_zeros(target):
    sizes = torch.tensor([162, 0, 2577, 446, 0, 83], device=target.device)
    given = routed(target.device, int(sizes.sum()), count=6, top_k=1)
    given["ids"] = torch.repeat_interleave(sizes)[:, None]
    gradients = assert_experts_gradients(given, target.backend)
    assert not gradients["gate_up"][[1, 4]].any() and not gradients["down"][[1, 4]].any()


def test_skipped_slots_get_zeros(target):
    given = routed(target.device, 30)
    given["ids"][::3], given["ids"][1, 0] = -1, 4
    given["weights"][::3] = torch.nan
    gradients = assert_experts_gradients(given, target.backend)
    assert not gradients["x"][::3].any() and not gradients["weights"][::3].any()


def test_a_nan_stays_with_its_token_and_its_expert(target):
    given = routed(target.device, 90, top_k=1) | {"backend": target.backend}
    given["ids"] = torch.arange(90, device=target.device)[:, None] // 30
    d_out = torch.randn_like(given["x"])
    clean = gradients_of(rafter.experts, given, tracked(given), d_out)
    given["x"][30:60] = d_out[30:60] = torch.nan
    for name, gradient in gradients_of(rafter.experts, given, tracked(given), d_out).items():
        others = [0, 2, 3] if gradient.ndim == 3 else [*range(30), *range(60, 90)]
        assert torch.equal(gradient[others], clean[name][others]), name


def test_no_tokens(target):
    layer = random_layer(random.Random(5), target.device, torch.bfloat16, 4, 64, 32)
    given = layer | {"x": normal(target.device, 0, 64), "router": normal(target.device, 4, 64)}
    call = partial(rafter.moe, top_k=2, backend=target.backend)
    gradients = gradients_of(call, given, tracked(given), given["x"])
    assert not any(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize("layout", ["transposed", "broadcast", "rows"])
def test_strided_d_out(target, layout):
    given = routed(target.device, 40) | {"backend": target.backend}
    d_out = {
        "transposed": normal(target.device, 64, 40).T,
        "broadcast": normal(target.device).expand(40, 64),
        "rows": normal(target.device, 40, 67)[:, 3:],
    }[layout]
    strided, contiguous = (
        gradients_of(rafter.experts, given, tracked(given), d) for d in (d_out, d_out.contiguous())
    )
    assert all(torch.equal(strided[name], contiguous[name]) for name in strided)


def test_every_way_to_run_backward_gives_the_same_bits(target):
    """The last pass through a graph works in place, and the others must not."""
    given = routed(target.device, 300 if target.device == "cuda" else 20, hidden=256, width=128)
    leaves = tracked(given)
    call = partial(rafter.experts, **given | leaves, backend=target.backend)
    out, d_out, inputs = call(), torch.randn_like(given["x"]), list(leaves.values())
    first, *others = (
        torch.autograd.grad(out, inputs, d_out, retain_graph=True),
        torch.autograd.grad(out, inputs, d_out, retain_graph=True),
        torch.autograd.grad(out, inputs, d_out),
        torch.autograd.grad(checkpoint(call, use_reentrant=False), inputs, d_out),
    )
    assert all(all(map(torch.equal, first, other)) for other in others)
    with torch.no_grad():
        torch.testing.assert_close(out, call())


def test_what_is_kept(target):
    given = small_layer(target.device) | {"x": normal(target.device, 10, 64)}
    given = tracked(given | {"router": normal(target.device, 4, 64)})
    out = rafter.moe(**given, top_k=2, backend=target.backend)
    saved = out.grad_fn.saved_tensors
    new = [t.shape for t in saved if t.numel() and not any(t is leaf for leaf in given.values())]
    preactivations = [(20, 64)] if target.device == "cuda" else []
    assert new == [(10, 2), (10, 2), (10, 4), *preactivations]


@pytest.mark.filterwarnings("ignore:`torch.jit.script")  # PyTorch's own, in its compiler.
@pytest.mark.parametrize("format", ["transposed", "nvfp4"])
def test_compiled_gradients_are_the_eager_ones(device, format):
    def both_forms(x, router, **layer):
        ids, weights = rafter.route(x[:, :4], 2)
        return rafter.experts(
            rafter.moe(x, router, top_k=2, **layer), ids=ids, weights=weights, **layer
        )

    given, _ = stored(small_layer(device), format)
    given["router"] = normal(device, 4, 64)
    torch.compiler.reset()
    compiled = torch.compile(both_forms, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (12, 33):
        given["x"], d_out = normal(device, 2, tokens, 64)
        ours, eager = (
            gradients_of(f, given, tracked(given), d_out) for f in (compiled, both_forms)
        )
        assert all(torch.equal(ours[name], eager[name]) for name in eager)


def test_the_operators_agree_with_their_shapes_for_tracing(device):
    layer = tracked(
        small_layer(device) | {"x": normal(device, 6, 64), "router": normal(device, 4, 64)}
    )
    layer["down"] = layer["down"].detach().mT.contiguous().mT.requires_grad_()
    check = partial(torch.library.opcheck, test_utils=("test_schema", "test_faketensor"))
    check(torch.ops.rafter.moe_in_training.default, (), layer | {"top_k": 2})
    del layer["router"]
    layer["ids"], layer["weights"] = rafter.route(normal(device, 6, 4), 2)
    check(torch.ops.rafter.experts_in_training.default, (), layer)


@pytest.mark.gpu
def test_one_graph_trains_on_any_routing():
    given = small_layer("cuda", 16, 256, 128) | {"router": normal("cuda", 16, 256), "top_k": 4}
    given["x"], d_out = normal("cuda", 2, 500, 256)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = gradients_of(rafter.moe, given, tracked(given), d_out)
    for tokens in (normal("cuda", 500, 256), normal("cuda", 1, 256)):
        given["x"].copy_(tokens)
        graph.replay()
        eager = gradients_of(rafter.moe, given, tracked(given), d_out)
        assert all(torch.equal(replayed[name], eager[name]) for name in eager)


@pytest.mark.gpu
def test_offsets_past_32_bits():
    given = routed("cuda", 40_000, count=8, top_k=8, hidden=7168, width=128)
    d_out = torch.randn_like(given["x"])
    d_out[:-64] = 0
    whole = gradients_of(rafter.experts, given, tracked(given), d_out)
    last = given | {name: given[name][-64:] for name in ("x", "ids", "weights")}
    whole |= {name: whole[name][-64:] for name in ("x", "weights")}
    assert_gradients(whole, plain_experts, last, d_out[-64:], torch.bfloat16)


def test_unsupported_gradients_are_errors():
    given = routed("cpu", 5)
    x = given["x"].requires_grad_()
    with pytest.raises(NotImplementedError, match="no backward pass for x"):
        rafter.experts(**stored(given, "fp8 row")[0]).sum().backward()
    down = rafter.quantize(given["down"], "nvfp4")
    scale = torch.ones((), requires_grad=True)
    learned = rafter.QuantizedTensor(down.codes, down.scales, global_scale=scale)
    with pytest.raises(NotImplementedError, match="no backward pass for down_global_scale"):
        rafter.experts(**given | {"down": learned}).sum().backward()
    (d_x,) = torch.autograd.grad(rafter.experts(**given).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        d_x.sum().backward()
