import pytest
import torch
from plain_attention import assert_attention, assert_batch, int32, offsets, padded, paged

from rafter import compat


def normal(device, *shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


@pytest.mark.parametrize("dim", [64, 59])
def test_flash_attn_func(device, dim):
    q, (k, v) = normal(device, 2, 30, 4, dim), normal(device, 2, 2, 50, 2, dim)
    assert_batch(compat.flash_attn_func(q, k, v), q, k, v)
    out, lse, pattern = compat.flash_attn_func(
        q, k, v, 0.0, 0.3, True, (9, -1), 5.0, None, True, True
    )
    assert_batch(out, q, k, v, lse, scale=0.3, causal=True, window=(9, -1), softcap=5.0)
    assert pattern.numel() == 0


@pytest.mark.parametrize("in_pages", [False, True])
def test_flash_attn_varlen_func(device, in_pages):
    q_lens, k_lens = [20, 0, 1], [33, 5, 64]
    queries = [normal(device, n, 4, 64) for n in q_lens]
    keys, values = ([normal(device, n, 2, 64) for n in k_lens] for _ in "kv")
    k, v, table = torch.cat(keys), torch.cat(values), None
    if in_pages:
        k, v, table = paged([padded(keys, 64), padded(values, 64)], 16)
    lengths = (offsets(q_lens, device), offsets(k_lens, device), 20, 64)
    out, lse, _ = compat.flash_attn_varlen_func(
        torch.cat(queries), k, v, *lengths, causal=True, return_attn_probs=True, block_table=table
    )
    assert_attention(out, list(zip(queries, keys, values, strict=True)), lse, causal=True)


@pytest.mark.parametrize("layout", ["plain", "larger", "cache_batch_idx", "block_table"])
@pytest.mark.parametrize("lengths", [30, [0, 30, 61]])
@pytest.mark.parametrize("appended", [0, 3])
def test_flash_attn_with_kvcache(device, layout, lengths, appended):
    q, new = normal(device, 3, 3, 4, 64), normal(device, 2, 3, appended, 2, 64)
    before = normal(device, 2, 3 if layout in ("plain", "block_table") else 5, 64, 2, 64)
    rows = [4, 0, 2] if layout == "cache_batch_idx" else [0, 1, 2]
    starts = [lengths] * 3 if isinstance(lengths, int) else lengths
    after = before.clone()
    for sequence, (row, start) in enumerate(zip(rows, starts, strict=True)):
        after[:, row, start : start + appended] = new[:, sequence]
    caches = list(before)
    options = {"cache_seqlens": lengths if isinstance(lengths, int) else int32(lengths, device)}
    if layout == "block_table":
        *caches, options[layout] = paged(caches, 16)
    elif layout == "cache_batch_idx":
        options[layout] = int32(rows, device)

    out, lse = compat.flash_attn_with_kvcache(
        q, *caches, *(new if appended else ()), causal=True, return_softmax_lse=True, **options
    )
    assert_batch(out, q, *after[:, rows], lse, [n + appended for n in starts], causal=True)
    if layout == "block_table":
        caches = [pool[options[layout]].flatten(1, 2) for pool in caches]
    assert torch.equal(torch.stack(caches), after)
    assert torch.as_tensor(options["cache_seqlens"]).tolist() == lengths


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_rotary_embedding(device, interleaved, causal):
    q, k, v = normal(device, 3, 1, 3, 2, 64)
    caches = normal(device, 2, 1, 16, 2, 64)
    angles = 7 * normal(device, 16, 16)
    cos, sin = angles.cos(), angles.sin()

    def turned(x, positions):  # The first 32 elements of a head are 16 complex numbers.
        order = torch.arange(32) if interleaved else torch.arange(32).view(2, 16).T.flatten()
        pairs = torch.view_as_complex(x[..., order].double().unflatten(-1, (16, 2)).contiguous())
        turns = torch.complex(cos.double(), sin.double())[positions, None]
        result = x.clone()
        result[..., order] = torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)
        return result

    out = compat.flash_attn_with_kvcache(
        q, *caches, k, v, cos, sin, 5, causal=causal, rotary_interleaved=interleaved
    )
    torch.testing.assert_close(caches[0][:, 5:8], turned(k, [5, 6, 7]))
    expected_q = turned(q, [5, 6, 7] if causal else [5, 5, 5])
    assert_batch(out, expected_q, *caches, kv_lens=[8], causal=causal)


@pytest.mark.gpu
def test_a_graph_captures_a_decoding_step():
    q, k, v = normal("cuda", 3, 2, 1, 2, 64)
    caches, lengths = normal("cuda", 2, 2, 64, 2, 64), int32([3, 40], "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = compat.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths)
        lengths += 1
    for _ in range(2):
        k.normal_()
        graph.replay()
    assert torch.equal(caches[0][[0, 1], [4, 41]], k[:, 0])
    assert_batch(out, q, *caches, kv_lens=[5, 42])


@pytest.mark.parametrize(
    ("q_shape", "k_shape", "enable_gqa"),
    [
        ((2, 4, 20, 64), (2, 4, 33, 64), False),
        ((2, 4, 33, 64), (2, 2, 20, 64), True),
        ((2, 4, 1, 64), (1, 1, 33, 64), False),
        ((2, 1, 20, 64), (2, 4, 20, 64), False),
        ((3, 2, 4, 20, 64), (2, 4, 20, 64), False),
        ((4, 20, 64), (4, 33, 64), False),
        ((20, 64), (33, 64), False),
    ],
)
@pytest.mark.parametrize("is_causal", [False, True])
def test_sdpa_is_pytorchs(device, q_shape, k_shape, enable_gqa, is_causal, copies):
    q, (k, v) = normal(device, *q_shape), normal(device, 2, *k_shape)
    options = {"is_causal": is_causal, "enable_gqa": enable_gqa, "scale": 0.1}
    out = compat.scaled_dot_product_attention(q, k, v, **options)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), **options
    )
    torch.testing.assert_close(out.double(), expected, rtol=2**-7, atol=2**-7)
    assert out.is_contiguous()
    assert not copies


@pytest.mark.parametrize("dim", [64, 20])
def test_sdpa_on_transposed_projections(device, dim, copies):
    q, k, v = normal(device, 2, 40, 3, 4, dim).unbind(2)
    heads_first = (x.transpose(1, 2) for x in (q[:, :9], k, v))
    out = compat.scaled_dot_product_attention(*heads_first, is_causal=True)
    assert_batch(out.transpose(1, 2), q[:, :9], k, v, causal=True, top_left=True)
    assert not copies


@pytest.mark.parametrize("dim", [16, 20])
def test_sdpa_has_pytorch_s_gradient(device, dim):
    qkv = normal(device, 3, 1, 2, 9, dim).requires_grad_()
    exact = qkv.detach().double().requires_grad_()
    compat.scaled_dot_product_attention(*qkv, is_causal=True).sum().backward()
    torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=True).sum().backward()
    torch.testing.assert_close(qkv.grad.double(), exact.grad, rtol=2e-2, atol=2e-2)


X = torch.ones(1, 2, 4, 16, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (compat.flash_attn_func, "dropout_p"),
        (compat.flash_attn_func, "alibi_slopes"),
        (lambda *qkv, **kw: compat.flash_attn_varlen_func(*qkv, X, X, 2, 2, **kw), "dropout_p"),
        (lambda *qkv, **kw: compat.flash_attn_varlen_func(*qkv, X, X, 2, 2, **kw), "alibi_slopes"),
        (compat.flash_attn_with_kvcache, "alibi_slopes"),
        (compat.flash_attn_with_kvcache, "cache_leftpad"),
        (compat.scaled_dot_product_attention, "attn_mask"),
        (compat.scaled_dot_product_attention, "dropout_p"),
    ],
)
def test_what_is_missing_is_refused_by_name(function, name):
    with pytest.raises(NotImplementedError, match=name):
        function(X, X, X, **{name: 0.1 if name == "dropout_p" else X})


def test_unequal_heads_need_enable_gqa():
    with pytest.raises(ValueError, match="enable_gqa"):
        compat.scaled_dot_product_attention(X.repeat(1, 2, 1, 1), X, X)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"v": None}, "k and v come together"),
        ({"cache_seqlens": None}, "cache_seqlens"),
        ({"cache_seqlens": 7}, "from 0 to 6"),
        ({"cache_seqlens": torch.tensor([1])}, "int64"),
        ({"v": X.half()}, "v is torch.float16"),
        ({"q": X[:, :, :3]}, "heads"),
        ({"rotary_cos": torch.ones(8, 4)}, "rotary_sin"),
        ({"cache_batch_idx": X, "block_table": X}, "exclude each other"),
    ],
)
def test_a_refusal_leaves_the_cache_alone(change, words):
    caches = torch.zeros(2, 1, 8, 4, 16, dtype=torch.bfloat16)
    call = {"q": X, "k_cache": caches[0], "v_cache": caches[1], "k": X, "v": X, "cache_seqlens": 1}
    with pytest.raises(ValueError, match=words):
        compat.flash_attn_with_kvcache(**(call | change))
    assert not caches.any()
