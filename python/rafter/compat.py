"""flash-attn 2's functions and PyTorch's scaled_dot_product_attention, with their own signatures.

They take PyTorch tensors, and have gradients unless the keys are paged. An argument that Rafter
cannot honour raises NotImplementedError with its name.
"""

from typing import Any

import torch

from rafter._attention import attention

__all__ = [
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "scaled_dot_product_attention",
]

_DIM_MULTIPLE = 8


def _refuse(dropout_p: float = 0.0, **tensors: torch.Tensor | None) -> None:
    if dropout_p != 0:
        raise NotImplementedError(f"dropout_p is {dropout_p}; Rafter has no dropout, so pass 0")
    for name, tensor in tensors.items():
        if tensor is not None:
            raise NotImplementedError(f"{name} is not supported; it must be None")


def _attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None, **options: Any
) -> Any:
    """rafter.attention, with head dims padded to what it takes, as flash-attn pads them."""
    dim, v_dim = q.shape[-1], v.shape[-1]
    if dim != k.shape[-1] or not (dim % _DIM_MULTIPLE or v_dim % _DIM_MULTIPLE):
        return attention(q, k, v, scale=scale, **options)
    padded = (torch.nn.functional.pad(x, (0, -x.shape[-1] % _DIM_MULTIPLE)) for x in (q, k, v))
    result = attention(*padded, scale=dim**-0.5 if scale is None else scale, **options)
    if isinstance(result, tuple):
        return result[0][..., :v_dim], result[1]
    return result[..., :v_dim]


def _scores(causal: bool, window_size: tuple[int, int], softcap: float) -> dict[str, Any]:
    """In flash-attn, any negative side or cap means none."""
    left, right = window_size
    return {"causal": causal, "window": (max(left, -1), max(right, -1)), "softcap": max(softcap, 0)}


def _with_probabilities(result: Any) -> Any:
    """flash-attn's third result holds the dropout pattern, and is empty without dropout."""
    return (*result, result[0].new_empty(0)) if isinstance(result, tuple) else result


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over [batch, length, heads, dim]."""
    _refuse(dropout_p, alibi_slopes=alibi_slopes)
    scores = _scores(causal, window_size, softcap) | {"deterministic": deterministic}
    result = _attend(q, k, v, softmax_scale, return_lse=return_attn_probs, **scores)
    return _with_probabilities(result)


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> Any:
    """Attention over packed [tokens, heads, dim]; k and v are pages if there is a block_table."""
    _refuse(dropout_p, alibi_slopes=alibi_slopes)
    if block_table is None:
        keys = {"cu_seqlens_k": cu_seqlens_k}
    else:
        keys = {"page_table": block_table, "kv_lens": cu_seqlens_k.diff()}
    result = _attend(
        q,
        k,
        v,
        softmax_scale,
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        return_lse=return_attn_probs,
        deterministic=deterministic,
        **keys,
        **_scores(causal, window_size, softcap),
    )
    return _with_probabilities(result)


def _rotate(
    x: torch.Tensor,
    positions: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    interleaved: bool,
) -> torch.Tensor:
    """Applies the rotary embedding to the first 2 * cos.shape[1] elements of each head."""
    half = cos.shape[1]
    if cos.shape != sin.shape or 2 * half > x.shape[-1]:
        raise ValueError(
            f"rotary_cos has shape {list(cos.shape)} and rotary_sin {list(sin.shape)}; both must "
            f"be [positions, at most {x.shape[-1] // 2}]"
        )
    first = slice(0, 2 * half, 2) if interleaved else slice(0, half)
    second = slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half)
    cos, sin = (table[positions].unsqueeze(-2).float() for table in (cos, sin))
    rotated = x.clone()
    rotated[..., first] = x[..., first] * cos - x[..., second] * sin
    rotated[..., second] = x[..., first] * sin + x[..., second] * cos
    return rotated


def _check_appended(name: str, new: torch.Tensor, cache: torch.Tensor, *rows: int) -> None:
    shape = [*rows, *cache.shape[2:]]
    if (list(new.shape), new.dtype, new.device) != (shape, cache.dtype, cache.device):
        raise ValueError(
            f"{name} is {new.dtype} {list(new.shape)} on {new.device}; to go into {name}_cache it "
            f"must be {cache.dtype} {shape} on {cache.device}"
        )


def _slots(
    positions: torch.Tensor, page_table: torch.Tensor | None, page_size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Where in a cache each sequence's positions [batch, tokens] lie."""
    if page_table is None:
        return torch.arange(len(positions), device=positions.device)[:, None], positions
    return page_table.gather(1, positions // page_size), positions % page_size


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes any k and v into the caches from cache_seqlens on, then attends to the caches.

    cache_seqlens itself is not advanced. Nothing synchronises, so a graph can capture the call.
    """
    _refuse(cache_leftpad=cache_leftpad, alibi_slopes=alibi_slopes)
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("k and v come together, and with the cache_seqlens at which they go")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError("rotary_cos and rotary_sin come together, and with k and v")
    page_table, page_size = block_table, k_cache.shape[1]
    if cache_batch_idx is not None:
        if block_table is not None:
            raise ValueError("cache_batch_idx and block_table exclude each other; give one")
        page_table = cache_batch_idx[:, None]  # Each sequence is one long page.
    elif block_table is None and len(k_cache) > len(q):
        k_cache, v_cache = k_cache[: len(q)], v_cache[: len(q)]

    appended = 0 if k is None else k.shape[1]
    options = _scores(causal, window_size, softcap)
    options.update(page_table=page_table, splits=num_splits, return_lse=return_softmax_lse)
    if cache_seqlens is not None and not isinstance(cache_seqlens, torch.Tensor):
        room = page_size * (1 if page_table is None else page_table.shape[-1]) - appended
        if not 0 <= cache_seqlens <= room:
            raise ValueError(f"cache_seqlens is {cache_seqlens}; it must be from 0 to {room}")
        options["max_seqlen_k"] = cache_seqlens + appended
        cache_seqlens = torch.full(q.shape[:1], cache_seqlens, dtype=torch.int32, device=q.device)
    lengths = None if cache_seqlens is None else cache_seqlens.contiguous()

    if k is not None and v is not None and lengths is not None:
        _check_appended("k", k, k_cache, len(q), appended)
        _check_appended("v", v, v_cache, len(q), appended)
        # A call without queries checks all the rest, so that a refusal leaves the caches alone.
        _attend(q[:, :0], k_cache, v_cache, softmax_scale, kv_lens=lengths, **options)
        steps = torch.arange(max(appended, q.shape[1]), device=q.device)
        positions = lengths[:, None] + steps
        if rotary_cos is not None and rotary_sin is not None:
            # Without a mask, flash-attn puts every query at the first new position.
            masked = causal or max(window_size) >= 0
            tables = (rotary_cos, rotary_sin, rotary_interleaved)
            q = _rotate(q, positions[:, : q.shape[1] if masked else 1], *tables)
            k = _rotate(k, positions[:, :appended], *tables)
        slots = _slots(positions[:, :appended], page_table, page_size)
        k_cache[slots], v_cache[slots] = k, v
        lengths = lengths + appended
    return _attend(q, k_cache, v_cache, softmax_scale, kv_lens=lengths, **options)


def _broadcast_heads(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """Without enable_gqa, heads broadcast as any other dimension does."""
    heads = [x.shape[1] for x in tensors]
    if len(set(heads) - {1}) > 1:
        raise ValueError(
            f"query, key and value have {heads} heads; unequal counts need enable_gqa=True"
        )
    counts = (max(heads), max(heads[1:]), max(heads[1:]))
    return [x.expand(-1, count, -1, -1) for x, count in zip(tensors, counts, strict=True)]


def _attend_heads_first(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> torch.Tensor:
    """Attention over [batch, heads, length, dim]. A contiguous query gets a contiguous result."""
    contiguous = query.is_contiguous()
    if not enable_gqa and not query.shape[1] == key.shape[1] == value.shape[1]:
        query, key, value = _broadcast_heads(query, key, value)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    padded = query.shape[-1] % _DIM_MULTIPLE or value.shape[-1] % _DIM_MULTIPLE
    if contiguous and not (padded or q.requires_grad or k.requires_grad or v.requires_grad):
        out = query.new_empty((*query.shape[:-1], value.shape[-1]))
        attention(q, k, v, causal=causal, scale=scale, top_left=True, out=out.transpose(1, 2))
        return out
    result: torch.Tensor = _attend(q, k, v, scale, causal=causal, top_left=True).transpose(1, 2)
    return result.contiguous() if contiguous else result


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Attention over [..., heads, length, dim]. The causal mask is aligned top-left."""
    _refuse(dropout_p, attn_mask=attn_mask)
    options = (is_causal, scale, enable_gqa)
    ranks = (query.ndim, key.ndim, value.ndim)
    if ranks == (4, 4, 4) and query.shape[0] == key.shape[0] == value.shape[0]:
        return _attend_heads_first(query, key, value, *options)
    if min(ranks) < 2:
        raise ValueError(f"query, key and value have {ranks} dimensions; each needs at least 2")
    headed = [x[None] if x.ndim == 2 else x for x in (query, key, value)]
    shapes = (x.shape[:-3] for x in headed)
    leading = torch.broadcast_shapes(*shapes)  # type: ignore[no-untyped-call]
    expanded = (x.expand(*leading, *x.shape[-3:]) for x in headed)
    q, k, v = (x.reshape(leading.numel(), *x.shape[-3:]) for x in expanded)
    out = _attend_heads_first(q, k, v, *options)
    return out[0, 0] if max(ranks) == 2 else out.view(*leading, *out.shape[1:])
