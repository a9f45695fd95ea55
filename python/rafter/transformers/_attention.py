"""attn_implementation="rafter"."""

from typing import Any

import torch

from rafter._attention import attention
from rafter.nn._precision import in_16_bits
from rafter.transformers._mask import ELSEWHERE, Mask

# Arguments by which some models change the scores in ways that the kernels have no place for.
_REFUSED = ("position_bias", "alibi", "head_mask", "indices", "block_indices")


def _reordered(tokens: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    return tokens.take_along_dim(order[:, :, None, None], dim=1)


def _as_packed(k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int]:
    """[batch, length, heads, dim] as [tokens, heads, dim], and the tokens from one row to the next.

    A cache keeps each head's tokens together. It is viewed without a copy, as if the other heads of
    a row were more tokens, which nothing reads.
    """
    batch, length, heads, _ = k.shape
    if not all(x.transpose(1, 2).is_contiguous() and not x.requires_grad for x in (k, v)):
        return k.flatten(0, 1), v.flatten(0, 1), length

    def view(x: torch.Tensor) -> torch.Tensor:
        dim = x.shape[-1]
        shape = ((batch - 1) * heads * length + length, heads, dim)
        return x.transpose(1, 2).flatten().as_strided(shape, (dim, length * dim, 1))

    return view(k), view(v), heads * length


def _masked(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Mask, **options: Any) -> Any:
    options.update(causal=mask.causal, window=mask.window)
    if mask.offsets is not None:
        options.update(cu_seqlens_q=mask.offsets, cu_seqlens_k=mask.offsets)
        options.update(max_seqlen_q=q.shape[1], max_seqlen_k=q.shape[1])
        packed = attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), **options)
        return packed.unflatten(0, q.shape[:2])
    if mask.key_order is not None:
        k, v = _reordered(k, mask.key_order), _reordered(v, mask.key_order)
    if mask.key_starts is not None:
        options.update(max_seqlen_k=k.shape[1])
        k, v, row = _as_packed(k, v)
        row_starts = torch.arange(0, (len(q) + 1) * row, row, dtype=torch.int32, device=q.device)
        row_starts[:-1] += mask.key_starts
        options.update(cu_seqlens_k=row_starts.clamp_(max=len(k)))
    if mask.query_order is None:
        return attention(q, k, v, kv_lens=mask.key_counts, **options)
    result = attention(_reordered(q, mask.query_order), k, v, kv_lens=mask.key_counts, **options)
    return _reordered(result, mask.query_order.argsort(dim=1))


def _implied_mask(module: torch.nn.Module, causal: bool | None, window: int | None) -> Mask:
    """For a model that asks for no mask, and leaves it to the layer."""
    causal = getattr(module, "is_causal", True) if causal is None else causal
    if window is None:
        return Mask(causal, (-1, -1))
    return Mask(causal, (window - 1, 0 if causal else window - 1))


def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """For AttentionInterface: from [batch, heads, length, dim] to [batch, length, heads, dim]."""
    if dropout:
        raise NotImplementedError(
            f"Rafter's attention has no dropout, and the model asks for {dropout}; set it to 0 in "
            "the config, or call model.eval()"
        )
    for name in _REFUSED:
        if others.get(name) is not None:
            raise NotImplementedError(f"Rafter's attention takes no {name}; {ELSEWHERE}")
    mask = attention_mask
    if mask is None:
        mask = _implied_mask(module, is_causal, sliding_window)
    elif not isinstance(mask, Mask):
        raise NotImplementedError(
            f"Rafter takes padding as [batch, length], and no mask of shape {list(mask.shape)}; "
            + ELSEWHERE
        )
    elif (mask.causal or mask.key_counts is not None) and mask.length != key.shape[2]:
        raise NotImplementedError(
            f"this model has {key.shape[2]} keys under a mask for {mask.length}; {ELSEWHERE}"
        )
    if cu_seq_lens_q is not None and mask.key_counts is None and query.shape[2] == key.shape[2]:
        mask = mask._replace(offsets=cu_seq_lens_q.int())
    q, k, v = (in_16_bits(x).transpose(1, 2) for x in (query, key, value))
    return _masked(q, k, v, mask, scale=scaling, softcap=softcap or 0.0, sinks=s_aux), None
