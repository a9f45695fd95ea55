"""The gradients of rafter.linear against float64 autograd."""

from functools import partial

import pytest
import torch
from plain_gradients import assert_gradients, gradients_of, tracked
from test_moe import normal

import rafter


def plain_linear(x, w, dtype, bias=None, scale=1.0, group_ends=None, **_):
    x, w, scale = x.to(dtype), w.to(dtype), torch.as_tensor(scale, device=x.device).to(dtype)
    bias = torch.zeros_like(w[..., 0]) if bias is None else bias.to(dtype)
    if group_ends is None:
        across_tokens = (..., None, slice(None)) if x.ndim > 1 else ...
        return x @ w.mT * torch.atleast_1d(scale)[across_tokens] + bias[across_tokens]
    ends = group_ends.cummax(0).values
    groups = torch.searchsorted(ends, torch.arange(len(x), device=x.device), right=True)
    each = plain_linear(x, w, dtype, bias, scale)
    return sum(y * (groups == group)[:, None] for group, y in enumerate(each))


def assert_linear_gradients(given, backend, names=("x", "w", "bias"), d_out=None):
    call = partial(rafter.linear, backend=backend)
    d_out = torch.randn_like(call(**given)) if d_out is None else d_out
    gradients = gradients_of(call, given, [name for name in names if name in given], d_out)
    if isinstance(given["w"], rafter.QuantizedTensor):
        given = given | {"w": given["w"].dequantize()}
    assert_gradients(gradients, plain_linear, given, d_out, given["x"].dtype)
    return gradients


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("x", "w", "bias"),
    [
        ((70, 128), (192, 128), (192,)),
        ((2, 3, 7, 72), (4, 72), (1, 4)),
        ((33, 45), (101, 45), (101,)),
        ((64,), (24, 64), (24,)),
        ((9, 1), (1, 1), (1,)),
        ((0, 64), (24, 64), (24,)),
        ((2, 3, 20, 64), (2, 3, 40, 64), (2, 3, 40)),
        ((20, 64), (3, 40, 64), (40,)),
        ((64,), (3, 40, 64), (3, 40)),
    ],
)
def test_shapes(target, dtype, x, w, bias):
    shapes = {"x": x, "w": w, "bias": bias}
    given = {name: normal(target.device, *shape, dtype=dtype) for name, shape in shapes.items()}
    assert_linear_gradients(given, target.backend)


@pytest.mark.parametrize("name", ["x", "w", "bias"])
def test_views_scales_and_a_float32_result(target, name):
    device = target.device
    given = {"x": normal(device, 96, 48).T, "w": normal(device, 96, 80).T}
    given["bias"], given["scale"] = normal(device, 2, 80, dtype=torch.float32)
    given["out_dtype"] = torch.float32
    gradient = assert_linear_gradients(given, target.backend, [name])[name]
    assert name != "w" or gradient.stride() == given["w"].stride()
    ones = torch.ones((), device=device).expand(48, 80)
    assert_linear_gradients(given | {"scale": 0.3}, target.backend, [name], ones)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8 row", "fp8 128x128"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_quantised_weights_pass_the_gradient_on_and_x_is_not_kept(target, format, dtype):
    if format.startswith("fp8") and target.backend == "sm80":
        pytest.skip("FP8 needs sm90")
    name, _, granularity = format.partition(" ")
    w = rafter.quantize(normal(target.device, 200, 256), name, granularity=granularity or None)
    x = normal(target.device, 3, 11, 256, dtype=dtype)
    assert_linear_gradients(
        {"x": x, "w": w, "bias": normal(target.device, 200)}, target.backend, ["x", "bias"]
    )
    y = rafter.linear(x.requires_grad_(), w)
    assert all(tensor.shape != x.shape for tensor in y.grad_fn.saved_tensors)


def grouped(device, rows, ends, n=72, k=136):
    count = len(ends)
    given = {"x": (rows, k), "w": (count, n, k), "bias": (count, n)}
    given = {name: normal(device, *shape) for name, shape in given.items()}
    return given | {"group_ends": torch.tensor(ends, dtype=torch.int32, device=device)}


@pytest.mark.parametrize("sizes", [(72, 136), (600, 264), (13, 24)])
@pytest.mark.parametrize("ends", [[5, 5, 140, 141], [90, -3, 20, 999], [0, 0]])
def test_groups(target, ends, sizes):
    given = grouped(target.device, 150, ends, *sizes)
    assert_linear_gradients(given, target.backend)
    given["scale"] = normal(target.device, len(ends), sizes[0], dtype=torch.float32)
    assert_linear_gradients(given | {"w": given["w"].mT.contiguous().mT}, target.backend)


def test_rows_past_the_last_group(target):
    given = grouped(target.device, 256, [64, 192])
    d_out = normal(target.device, 256, 72)
    clean = assert_linear_gradients(given, target.backend, d_out=d_out)
    assert not clean["x"][192:].any()
    given["x"][192:] = d_out[192:] = torch.nan
    poisoned = gradients_of(partial(rafter.linear, backend=target.backend), given, clean, d_out)
    assert all(torch.equal(poisoned[name], clean[name]) for name in clean)


def test_lora_on_nvfp4_weights_compiles(device):
    def two_layers(x, a, b):
        for w in weights:
            x = rafter.linear(x, w) + rafter.linear(rafter.linear(x, a), b)
        return x

    weights = [rafter.quantize(normal(device, 64, 64) / 8) for _ in range(2)]
    given = {"a": normal(device, 4, 64) / 8, "b": normal(device, 64, 4)}
    torch.compiler.reset()
    compiled = torch.compile(two_layers, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (12, 33):
        given["x"], d_out = normal(device, 2, tokens, 64)
        ours, eager = (
            gradients_of(f, given, tracked(given), d_out) for f in (compiled, two_layers)
        )
        assert all(eager[name].any() and torch.equal(ours[name], eager[name]) for name in eager)


def test_unsupported_gradients_are_errors():
    x, w = normal("cpu", 2, 8, 64)
    with pytest.raises(NotImplementedError, match="no backward pass for scale"):
        rafter.linear(x, w, scale=torch.ones(8, requires_grad=True)).sum().backward()
    narrow = [tensor.to(torch.float8_e4m3fn).requires_grad_() for tensor in (x, w)]
    with pytest.raises(NotImplementedError, match=r"no backward pass for [xw]"):
        rafter.linear(*narrow).sum().backward()
    y = rafter.linear(x.requires_grad_(), w.requires_grad_())
    (d_x,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        d_x.sum().backward()
