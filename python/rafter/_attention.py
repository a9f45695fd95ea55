"""Attention. Its gradient is in ops/_attention_gradient.py."""

from typing import Any

from rafter import _arrays, _native
from rafter._arrays import Array, DType
from rafter._dispatch import dispatched

_LARGEST_WINDOW = 2**31 - 1


def _mask(causal: bool, top_left: bool, window: tuple[int, int]) -> tuple[int, int, int]:
    """The flags and the window's two sides, as the C API takes them."""
    flags = _native.ATTENTION_CAUSAL if causal else 0
    if top_left:
        flags |= _native.ATTENTION_TOP_LEFT
    if window == (-1, -1):
        return flags, 0, 0
    if not hasattr(window, "__len__") or len(window) != 2 or min(window) < -1:
        raise ValueError(
            f"window is {window!r}; it must be (left, right), each a number of keys or -1 for all"
        )
    if window[0] >= 0:
        flags |= _native.ATTENTION_WINDOW_LEFT
    if window[1] >= 0:
        flags |= _native.ATTENTION_WINDOW_RIGHT
    left, right = (min(max(side, 0), _LARGEST_WINDOW) for side in window)
    return flags, left, right


def native_scoring(
    causal: bool, top_left: bool, window: tuple[int, int], scale: float | None, softcap: float
) -> tuple[int, float, float, int, int]:
    """How scores are scaled and masked, as _native.attention takes it."""
    flags, left, right = _mask(causal, top_left, window)
    if scale is not None:
        flags |= _native.ATTENTION_SCALE
    return flags, scale or 0.0, softcap, left, right


def allocate(
    q: Array, v: Array, with_lse: bool, out_dtype: DType | None, out: Array | None
) -> tuple[Array, Array | None]:
    shape, v_shape = tuple(q.shape), v.shape
    if len(shape) not in (3, 4) or len(v_shape) not in (3, 4):
        raise ValueError(
            f"q has shape {list(shape)} and v has shape {list(v_shape)}; each must be "
            "[batch, length, heads, dim], or [tokens, heads, dim] if packed"
        )
    default_dtype = "bfloat16" if q.itemsize == 1 else None
    result = _arrays.output(q, (*shape[:-1], v_shape[-1]), out_dtype, default_dtype, out)
    lse = _arrays.empty(q, (*shape[:-3], shape[-2], shape[-3]), "float32") if with_lse else None
    return result, lse


@dispatched
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    sinks: Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    kv_lens: Array | None = None,
    page_table: Array | None = None,
    q_descale: Array | float | None = None,
    k_descale: Array | float | None = None,
    v_descale: Array | float | None = None,
    return_lse: bool = False,
    top_left: bool = False,
    splits: int = 0,
    out_dtype: DType | None = None,
    out: Array | None = None,
    backend: str | None = None,
    deterministic: bool = False,
) -> Any:
    """softmax(mask(cap(q @ k.T * scale))) @ v for each sequence and head; or that and its LSE.

    A row that sees no key is 0. Lengths and page ids are int32 tensors that are read on the
    device, so one captured graph serves any of them.

    Args:
        q: [batch, length, heads, dim], or [tokens, heads, dim] with cu_seqlens_q; float16,
            bfloat16 or float8_e4m3fn.
        k: [batch, length, kv_heads, dim], [tokens, kv_heads, dim] with cu_seqlens_k, or
            [pages, page_size, kv_heads, dim] with page_table; q's dtype or float8_e4m3fn.
        v: Like k, with a dim of its own.
        causal: Hides the keys right of the diagonal, which joins the last query to the last key.
        scale: The default is 1 / sqrt(dim).
        window: The keys seen to the left and right of the diagonal; -1 is all of them.
        softcap: If not 0, scores become softcap * tanh(score / softcap).
        sinks: [heads]; a logit that joins each softmax.
        cu_seqlens_q: [batch + 1]; where each sequence starts. Likewise cu_seqlens_k.
        max_seqlen_q: A hint for the planner; a wrong one costs only time. Likewise max_seqlen_k.
        kv_lens: [batch]; the keys in use.
        page_table: [batch, pages of a sequence].
        q_descale: The multiplier of an FP8 q: a number, or float32 [kv_heads] or
            [batch, kv_heads]. Likewise k_descale and v_descale.
        return_lse: Also returns each row's natural log-sum-exp, sink included, as float32
            [batch, heads, length] or [heads, tokens].
        top_left: The diagonal joins the first query to the first key instead.
        splits: The parts that the keys are split in; 0 lets the planner choose.
        out_dtype: For an FP8 q, bfloat16 (the default) or float16. Otherwise q's dtype.
        backend: "cpu", "sm80" or "sm90". The default is the best for the tensors' device.
        deterministic: The gradients repeat their bits, as the result always does.
            torch.use_deterministic_algorithms asks for the same.
    """
    q, v = _arrays.adopt("q", q), _arrays.adopt("v", v)
    scoring = native_scoring(causal, top_left, window, scale, softcap)
    result, lse = allocate(q, v, return_lse, out_dtype, out)
    lengths = (cu_seqlens_q, cu_seqlens_k, kv_lens, page_table)
    _native.attention(
        (q, k, v, result, lse, sinks, *lengths, q_descale, k_descale, v_descale),
        *scoring,
        max_seqlen_q or 0,
        max_seqlen_k or 0,
        splits,
        backend,
    )
    if out is not None:
        result = out
    return (result, lse) if return_lse else result
