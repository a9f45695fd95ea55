"""Attention's gradients against float64 autograd, within twice the error of plain PyTorch."""

import pytest
import torch
from plain_attention import attend, int32, offsets, padded, paged

import rafter


def leaves(device, dtype, *shapes):
    return [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]


def plain_gradients(tensors, d_out, d_lse, lengths, dtype, options):
    """Of packed q, k, v and perhaps sinks, with `lengths` as (queries, keys) for each sequence."""
    q, k, v, *sinks = copies = [x.detach().to(dtype).requires_grad_() for x in tensors]
    queries, keys = zip(*lengths, strict=True)
    results = [
        attend(*sequence, dtype, sinks=sinks[0] if sinks else None, **options)
        for sequence in zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
    ]
    loss = (torch.cat([out for out, _ in results]).double() * d_out).sum()
    if d_lse is not None:
        loss = loss + (torch.cat([lse for _, lse in results], -1) * d_lse).sum()
    return torch.autograd.grad(loss, copies)


def assert_gradients(gradients, tensors, d_out, lengths, d_lse=None, **options):
    exact, plain = (
        plain_gradients(tensors, d_out, d_lse, lengths, dtype, options)
        for dtype in (torch.float64, d_out.dtype)
    )
    for name, got, want, rounded in zip("qkvs", gradients, exact, plain, strict=False):
        error = (got.reshape(want.shape) - want).abs().max().item()
        assert error <= 2 * (rounded - want).abs().max().item(), name


def assert_dense(target, heads, queries, keys, dims, dtype=torch.bfloat16, d_out=None, **options):
    q, k, v = leaves(
        target.device,
        dtype,
        (2, queries, heads[0], dims[0]),
        (2, keys, heads[1], dims[0]),
        (2, keys, heads[1], dims[1]),
    )
    out = rafter.attention(q, k, v, backend=target.backend, **options)
    d_out = torch.randn_like(out) if d_out is None else d_out(out)
    gradients = torch.autograd.grad(out, (q, k, v), d_out)
    options.pop("deterministic", None)
    packed = [x.flatten(0, 1) for x in (q, k, v)]
    assert_gradients(gradients, packed, d_out.flatten(0, 1), [(queries, keys)] * 2, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (192, 128), (256, 256), (40, 72)])
@pytest.mark.parametrize("deterministic", [False, True])
def test_dims(target, dtype, dims, deterministic):
    assert_dense(target, (2, 1), 70, 133, dims, dtype, causal=True, deterministic=deterministic)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": (17, 5)},
        {"window": (30, -1), "causal": True},
        {"causal": True, "top_left": True},
        {"softcap": 2.0},
        {"scale": -0.2},
    ],
    ids=str,
)
def test_options(target, options):
    assert_dense(target, (6, 2), 90, 150, (32, 32), **options)


@pytest.mark.parametrize(
    "d_out",
    [
        lambda out: torch.randn_like(out.mT.contiguous()).mT,
        lambda out: out.new_ones(()).expand_as(out),
    ],
    ids=["transposed", "broadcast"],
)
def test_strided_d_out(target, d_out):
    assert_dense(target, (2, 2), 40, 50, (64, 64), d_out=d_out)


def test_packed_sequences_with_sinks_and_lse(target):
    lengths = [(0, 9), (76, 1), (34, 140), (130, 130)]
    heads = 16  # Enough sinks for plain PyTorch's largest error to be a steady measure.
    shapes = (240, heads, 16), (280, 2, 16), (280, 2, 16), (heads,)
    q, k, v, sinks = tensors = leaves(target.device, torch.bfloat16, *shapes)
    cu_q, cu_k = (offsets(side, target.device) for side in zip(*lengths, strict=True))
    results = rafter.attention(
        q, k, v, causal=True, sinks=sinks, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k,
        return_lse=True, backend=target.backend,
    )  # fmt: skip
    d_out, d_lse = (torch.randn_like(result) for result in results)
    gradients = torch.autograd.grad(results, tensors, (d_out, d_lse))
    assert_gradients(gradients, tensors, d_out, lengths, d_lse, causal=True)
    assert not gradients[1][:9].any()
    assert not gradients[0][:75].any()


def test_the_least_sink_has_no_gradient(target):
    q, k = leaves(target.device, torch.bfloat16, (1, 4, 2, 16), (1, 2, 2, 16))
    sinks = torch.full((2,), torch.finfo(torch.float32).min, device=target.device).requires_grad_()
    rafter.attention(q, k, k, causal=True, sinks=sinks, backend=target.backend).sum().backward()
    assert not sinks.grad.any()
    assert q.grad.isfinite().all()


def test_only_the_lse_is_used(target):
    q, k, v = leaves(target.device, torch.float16, *[(1, 20, 2, 16)] * 3)
    lse = rafter.attention(q, k, v, return_lse=True, backend=target.backend)[1]
    gradients = torch.autograd.grad(lse.sum(), (q, k, v))
    assert_gradients(
        gradients, [q[0], k[0], v[0]], torch.zeros_like(q[0]), [(20, 20)], lse[0] * 0 + 1
    )


def test_keys_past_kv_lens_get_zero(target):
    q, k, v = leaves(target.device, torch.bfloat16, (2, 5, 2, 32), (45, 2, 32), (45, 2, 32))
    caches = [padded(x.detach().split([13, 32]), 48).requires_grad_() for x in (k, v)]
    kv_lens = int32([13, 32], target.device)
    out = rafter.attention(q, *caches, kv_lens=kv_lens, backend=target.backend)
    d_out = torch.randn_like(out)
    dq, *d_caches = torch.autograd.grad(out, (q, *caches), d_out)
    used = torch.arange(48, device=target.device) < kv_lens[:, None]
    assert not any(gradient[~used].any() for gradient in d_caches)
    gradients = [dq, *(gradient[used] for gradient in d_caches)]
    assert_gradients(gradients, [q.flatten(0, 1), k, v], d_out.flatten(0, 1), [(5, 13), (5, 32)])


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_pytorch_s_deterministic_mode_repeats_the_bits(compiled):
    qkv = leaves("cuda", torch.bfloat16, *[(2, 4096, 8, 128)] * 3)
    attention = rafter.attention
    if compiled:
        attention = torch.compile(attention, fullgraph=True, backend="aot_eager")
    d_out = torch.randn_like(qkv[0])
    expected = torch.autograd.grad(rafter.attention(*qkv, deterministic=True), qkv, d_out)
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(3):
            assert all(map(torch.equal, torch.autograd.grad(attention(*qkv), qkv, d_out), expected))
    finally:
        torch.use_deterministic_algorithms(False)


def test_compiled_gradients_are_the_eager_ones(device):
    tensors = leaves(device, torch.bfloat16, (2, 33, 4, 16), (2, 40, 2, 16), (2, 40, 2, 16), (4,))

    def loss(q, k, v, sinks):
        options = {"causal": True, "window": (9, -1), "scale": 0.3, "deterministic": True}
        return rafter.attention(q, k, v, sinks=sinks, **options).sum()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager", dynamic=True)
    eager, traced = (torch.autograd.grad(f(*tensors), tensors) for f in (loss, compiled))
    assert all(map(torch.equal, eager, traced))


def test_opcheck(device):
    q, k, v, sinks = leaves(device, torch.float16, *[(1, 9, 2, 16)] * 3, (2,))
    options = {"causal": True, "sinks": sinks, "deterministic": True}
    torch.library.opcheck(torch.ops.rafter.attention.default, (q, k, v), options)
    out, lse = rafter.attention(q, k, v, return_lse=True, **options)
    arguments = [x.detach() for x in (out, lse, q, k, v, out, lse)]
    options["sinks"] = sinks.detach()
    torch.library.opcheck(torch.ops.rafter.attention_backward.default, arguments, options)


def test_unsupported_gradients_are_errors():
    q, k, v = leaves("cpu", torch.bfloat16, *[(1, 16, 2, 16)] * 3)
    *pools, table = paged([k, v], 4)
    with pytest.raises(NotImplementedError, match="page_table"):
        rafter.attention(q, *pools, page_table=table, kv_lens=int32([16], "cpu")).sum().backward()
    cache = k.detach().to(torch.float8_e4m3fn)
    with pytest.raises(NotImplementedError, match="e4m3"):
        rafter.attention(q, cache, cache).sum().backward()
    (dq,) = torch.autograd.grad(rafter.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        dq.sum().backward()
