"""rafter.linear on 16-bit and FP8 operands, plain and grouped, and the FP8 tensors themselves."""

import pytest
import torch
from plain_fp4 import assert_product, random_quantized

import rafter
from rafter import QuantizedTensor

FP8 = torch.float8_e4m3fn
FP8_SLACK = 2**-11  # Hopper's FP8 accumulator is narrow.
BLOCKS = {"tensor": (999, 999), "row": (1, 999), "1x128": (1, 128), "128x128": (128, 128)}


def normal(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device=device)


@pytest.fixture
def fp8_target(target):
    if target.backend == "sm80":
        pytest.skip("FP8 needs sm90")
    return target


def spread(scales, shape, block):
    """One scale for each element."""
    wide = scales.double().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return wide[..., : shape[-2], : shape[-1]]


@pytest.mark.parametrize("layout", ["TN", "NN", "NT", "TT"])
@pytest.mark.parametrize(
    ("x_shape", "w_shape"),
    [
        ((136, 72), (200, 72)),
        ((5, 37), (19, 37)),
        ((3, 8, 64), (24, 64)),
        ((2, 8, 64), (2, 24, 64)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_layouts_are_not_copied(target, layout, x_shape, w_shape, dtype, copies):
    x, w = (normal(target.device, *shape, dtype=dtype) for shape in (x_shape, w_shape))
    x = x if layout[0] == "T" else x.mT.contiguous().mT
    w = w if layout[1] == "N" else w.mT.contiguous().mT
    bias = normal(target.device, w_shape[-2])
    y = rafter.linear(x, w, bias=bias, scale=0.5, backend=target.backend)
    assert y.dtype == dtype
    assert_product(y, x, w.double(), 0.5, bias.double())
    assert not copies


def test_only_activations_are_ever_copied(target, copies):
    x, w = normal(target.device, 2, 16, 128)[..., ::2]
    assert_product(rafter.linear(x, w.contiguous(), backend=target.backend), x, w.double())
    assert copies == ["x"]
    with pytest.raises(NotImplementedError, match="w has strides"):
        rafter.linear(x, w, backend=target.backend)


@pytest.mark.parametrize("format", ["dense", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("ends", [[64, 192], [0, 1, 1, 130, 256], [0, 0]])
def test_groups(target, format, ends):
    x, bias = normal(target.device, 256, 128), normal(target.device, len(ends), 72)
    w = values = normal(target.device, len(ends), 72, 128)
    if format != "dense":
        w, values = random_quantized(w.shape, format, target.device)
    group_ends = torch.tensor(ends, dtype=torch.int32, device=target.device)
    out = torch.full((256, 72), torch.nan, device=target.device)
    rafter.linear(x, w, bias=bias, group_ends=group_ends, out=out, backend=target.backend)
    for group, rows in enumerate(map(slice, [0, *ends], ends)):
        assert_product(out[rows], x[rows], values[group].double(), bias=bias[group].double())
    assert not out[ends[-1] :].any()


@pytest.mark.parametrize("granularity", BLOCKS)
@pytest.mark.parametrize("shape", [(130, 272), (2, 3, 5, 144)])
def test_quantize_to_fp8(device, granularity, shape):
    x = normal(device, *shape) * normal(device, *shape[:-1], 1)
    q = rafter.quantize(x, "fp8", granularity=granularity)
    assert (q.shape, q.codes.dtype) == (shape, FP8)
    block = BLOCKS[granularity]
    magnitudes = x.abs().float().reshape(-1, *shape[-2:])
    largest = torch.nn.functional.max_pool2d(magnitudes, block, ceil_mode=True)
    scales = (q.global_scale if q.scales is None else q.scales).reshape(largest.shape)
    torch.testing.assert_close(scales, largest / 448)
    steps = spread(scales, shape, block).reshape(shape)
    values = q.codes.double() * steps
    assert ((values - x).abs() <= (2**-4 * x.abs() + 2**-10 * steps) * 1.001).all()
    torch.testing.assert_close(q.to("cpu").dequantize(), values.float().cpu(), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("scale_shape", "block"),
    [((), "tensor"), ((1,), "tensor"), ((130,), "row"), ((130, 1), "row"), ((2, 3), "128x128")],
)
def test_fp8_as_checkpoints_hold_it(device, scale_shape, block):
    codes, scales = normal(device, 130, 272).to(FP8), 1 + normal(device, *scale_shape).abs()
    as_matrix = scales.reshape(len(scales) if scales.ndim else 1, -1)
    expected = codes.double() * spread(as_matrix, codes.shape, BLOCKS[block])
    for given in (codes, codes.view(torch.uint8)):
        assert torch.equal(QuantizedTensor(given, scales, format="fp8").dequantize(), expected)


@pytest.mark.parametrize(
    ("of_x", "of_w"), [("row", "row"), ("row", "tensor"), ("tensor", "row"), ("1x128", "128x128")]
)
@pytest.mark.parametrize("tokens", [(1,), (2, 70)])
def test_fp8_products(fp8_target, of_x, of_w, tokens):
    device, backend = fp8_target
    x = normal(device, *tokens, 384, dtype=torch.float16)
    w = rafter.quantize(normal(device, 200, 384), "fp8", granularity=of_w)
    q = rafter.quantize(x, "fp8", granularity=of_x)
    y = rafter.linear(q, w, out_dtype=x.dtype, backend=backend)
    assert_product(y, q.dequantize(), w.dequantize().double(), slack=FP8_SLACK)
    if of_x != "tensor":
        assert torch.equal(rafter.linear(x, w, backend=backend), y)


def test_plain_fp8_tensors_in_groups(fp8_target):
    device, backend = fp8_target
    x, w = normal(device, 40, 128).to(FP8), normal(device, 2, 48, 128).to(FP8)
    group_ends = torch.tensor([9, 40], dtype=torch.int32, device=device)
    y = rafter.linear(x, w, scale=0.25, group_ends=group_ends, backend=backend)
    assert y.dtype == torch.bfloat16
    for group, rows in enumerate([slice(9), slice(9, 40)]):
        assert_product(y[rows], x[rows], w[group].double(), 0.25, slack=FP8_SLACK)


X = torch.ones(4, 256, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: rafter.linear(X, X.half()), "x has dtype bf16 and w has dtype fp16"),
        (lambda: rafter.linear(X, X, group_ends=torch.ones(1).int()), "with group_ends"),
        (lambda: rafter.linear(X, X[None], group_ends=torch.tensor([4])), "dtype int64"),
        (lambda: rafter.quantize(X, "fp8", granularity="column"), "granularity is 'column'"),
        (lambda: rafter.quantize(X, "nvfp4", granularity="row"), "it is for fp8"),
        (lambda: rafter.quantize(X, "fp8", scale_layout="tiled"), "scale_layout is 'tiled'"),
        (lambda: QuantizedTensor(X.to(FP8), torch.ones(3, 2), format="fp8"), r"shape \[3, 2\]"),
        (lambda: QuantizedTensor(X.to(FP8), 2.0, 3.0, "fp8"), "only one of them"),
    ],
)
def test_refusals(call, words):
    with pytest.raises((ValueError, NotImplementedError), match=words):
        call()
