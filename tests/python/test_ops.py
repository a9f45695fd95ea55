"""The operators as PyTorch sees them: compiled, traced, checked, and with gradients plugged in."""

import inspect
import subprocess
import sys

import pytest
import torch
from recorder import Recorder
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

import rafter
from rafter import compat
from rafter.ops._operator import Operator


def operands(device):
    def normal(*shape):
        return torch.randn(*shape, device=device).bfloat16()

    return {
        "x": normal(6, 128),
        "w": normal(32, 128),
        "qkv": normal(3, 2, 5, 2, 16),
        "starts": torch.tensor([0, 3, 8], dtype=torch.int32, device=device),
        "router": normal(4, 128),
        "gate_up": normal(4, 64, 128) / 8,
        "down": normal(4, 128, 32) / 8,
    }


def linear(x, w, **_):
    fp4, fp8 = rafter.quantize(w), rafter.quantize(w, "fp8", granularity="128x128")
    wrapped = rafter.QuantizedTensor(fp4.codes, fp4.scales, 0.25)
    results = [
        rafter.linear(x.view(2, -1, 128), w, bias=w[0, :32], scale=0.5, out_dtype=torch.float32),
        rafter.linear(x, fp4, scale=w[1, :32]),
        rafter.linear(x, wrapped, out=x.new_empty(len(x), 32)),
        rafter.linear(x, rafter.quantize(w, "mxfp4")),
        rafter.linear(rafter.quantize(x, global_scale=0.01), fp4.with_scale_layout("tiled")),
    ]
    if x.is_cpu or torch.cuda.get_device_capability() == (9, 0):
        results.append(rafter.linear(x, fp8))
    return results


def quantize(x, **_):
    reused = rafter.quantize(x, "fp8")
    rafter.quantize(2 * x, "fp8", out=reused)
    return reused.dequantize(), rafter.quantize(x, scale_layout="tiled").dequantize(x.dtype)


def attention(qkv, starts, **_):
    q, k, v = qkv
    packed = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": q.shape[1]}
    tokens, whole = q.flatten(0, 1), torch.cat([starts[:2], starts.new_full((1,), 10)])
    return (
        rafter.attention(q, k, v, causal=True, window=(2, 0), scale=0.3, return_lse=True),
        rafter.attention(*qkv.flatten(1, 2), **packed, out=torch.ones_like(tokens)),
        compat.scaled_dot_product_attention(*qkv.transpose(2, 3).contiguous(), is_causal=True),
        compat.flash_attn_func(q, k, v, softcap=2.0),
        compat.flash_attn_varlen_func(*qkv.flatten(1, 2), whole, whole, 7, 7, causal=True),
        compat.flash_attn_with_kvcache(
            q[:, :1], k.clone(), v.clone(), v[:, :1], k[:, :1], cache_seqlens=starts[:2]
        ),
    )


def moe(x, router, gate_up, down, **_):
    ids, weights = rafter.route(x[:, :4], 2, score="sigmoid")
    shared = {"shared_gate_up": gate_up[0], "shared_down": down[0]}
    return (
        rafter.experts(x, gate_up, down, ids, weights, activation="geglu", **shared),
        rafter.moe(x, router, rafter.quantize(gate_up), down, 2, return_routing=True),
    )


PROGRAMS = [linear, quantize, attention, moe]


def assert_same(actual, expected):
    torch.testing.assert_close(tree_leaves(actual), tree_leaves(expected), rtol=0, atol=0)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.filterwarnings("error::UserWarning")
def test_one_graph_with_symbolic_sizes(device, program):
    tensors = operands(device)
    backend = "aot_eager" if device == "cpu" else "inductor"  # The latter needs a C++ compiler.
    compiled = torch.compile(program, fullgraph=True, backend=backend)
    torch._dynamo.mark_dynamic(tensors["x"], 0)
    assert_same(compiled(**tensors), program(**tensors))
    tensors["x"] = tensors["x"].repeat(2, 1)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled(**tensors), program(**tensors))


@pytest.mark.parametrize("program", PROGRAMS)
def test_opcheck(device, program):
    tensors = operands(device)
    tensors["starts"][-1] = 10  # Rows of no sequence are not written, so they cannot be compared.
    with Recorder() as recorder:
        observed = program(**tensors)
    assert_same(observed, program(**tensors))
    # On the CPU one call of each operator will do, since each takes a second.
    calls = dict(recorder.calls).items() if device == "cpu" else recorder.calls
    assert calls
    for operator, args in calls:
        torch.library.opcheck(operator, args)


@pytest.mark.gpu
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_cuda_graph_holds_every_operator(program):
    tensors = operands("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = program(**tensors)
    for name, tensor in operands("cuda").items():
        tensors[name].copy_(tensor)
    graph.replay()
    assert_same(captured, program(**tensors))


@pytest.mark.parametrize("program", [quantize, attention, moe])
def test_shapes_without_memory(program):
    tensors = operands("cpu")
    expected = [(t.shape, t.dtype) for t in tree_leaves(program(**tensors))]
    with FakeTensorMode() as mode:
        fake = program(**tree_map_only(torch.Tensor, mode.from_tensor, tensors))
    for results in (fake, program(**operands("meta"))):
        assert [(t.shape, t.dtype) for t in tree_leaves(results)] == expected


def test_export():
    class Layer(torch.nn.Module):
        def forward(self, tensors):
            return moe(**tensors)

    tensors = operands("cpu")
    assert_same(torch.export.export(Layer(), (tensors,)).module()(tensors), moe(**tensors))


@pytest.mark.parametrize("name", ["linear", "attention", "route", "experts", "moe", "quantize"])
def test_schemas_have_the_functions_defaults(name):
    schema = {arg.name: arg for arg in getattr(torch.ops.rafter, name).default._schema.arguments}
    for parameter in inspect.signature(getattr(rafter, name)).parameters.values():
        if parameter.name != "out" and not parameter.name.startswith("return_"):
            default = None if parameter.default is parameter.empty else parameter.default
            assert tree_leaves(schema[parameter.name].default_value) == tree_leaves(default)


def test_compiling_after_importing_rafter_first():
    program = """
import rafter, torch
x = torch.ones(2, 16).half()
assert torch.compile(rafter.linear, fullgraph=True, backend="eager")(x, x).sum() == 64
"""
    subprocess.run([sys.executable, "-c", program], check=True)


PRODUCT = Operator(
    "test_product",
    "(Tensor x, Operand w, Tensor? bias=None) -> (Tensor out)",
    lambda x, w, bias: x * w.dequantize(),
    lambda call: torch.empty_like(call.x),
)


@PRODUCT.gradient(unused=lambda needed: ["x"])
def product_gradient(call, needed, d_out):
    assert call.x is None
    return {"x": d_out * call.w.dequantize()}


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_is_computed_or_refused_by_name(compiled):
    def product(x, w, bias=None):
        return PRODUCT(x=x, w=w, bias=bias)

    if compiled:
        product = torch.compile(product, fullgraph=True, backend="aot_eager")
    x, w = torch.randn(2, 16, requires_grad=True), rafter.quantize(torch.randn(2, 16))
    product(x, w).sum().backward()
    assert torch.equal(x.grad, w.dequantize())
    y = product(x, w, torch.ones(16, requires_grad=True))
    with pytest.raises(NotImplementedError, match="no backward pass for bias"):
        y.sum().backward()
