"""Turns transformers' request for a mask into ranges of keys, once for all of a model's layers."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from transformers.masking_utils import causal_mask_function

ELSEWHERE = 'use attn_implementation="sdpa" or "eager" for it'
_NO_TENSOR = f"this model works on the attention mask itself, and Rafter makes none; {ELSEWHERE}"


class Mask(NamedTuple):
    """What the attention layers get in place of a [batch, 1, queries, keys] tensor.

    Attributes:
        length: The keys that it was made for, in use or not.
        key_counts: int32 [batch]; the keys in use, if not all of them.
        key_starts: int32 [batch]; the first key in use, if not 0.
        key_order: [batch, keys]; brings the keys in use together, if there are gaps between them.
        query_order: [batch, queries]; keeps the queries in step with that.
        offsets: int32 [sequences + 1]; where the sequences that share rows of the batch start.
    """

    causal: bool
    window: tuple[int, int]
    length: int | None = None
    key_counts: torch.Tensor | None = None
    key_starts: torch.Tensor | None = None
    key_order: torch.Tensor | None = None
    query_order: torch.Tensor | None = None
    offsets: torch.Tensor | None = None

    @property
    def ndim(self) -> int:
        """Tells transformers that this is a finished mask, and not one of padding."""
        return 4

    def __radd__(self, _scores: Any) -> NoReturn:
        raise NotImplementedError(_NO_TENSOR)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            raise NotImplementedError(_NO_TENSOR)
        return tuple.__getitem__(self, index)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"the mask has no {name}: {_NO_TENSOR}")


def _can_read(tensor: torch.Tensor) -> bool:
    """Whether the host may look at the values, which a graph would then hold for ever."""
    return not (
        torch.compiler.is_compiling()
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def _window(causal: bool, size: int | None, config: Any, length: int) -> tuple[int, int]:
    if size is None:
        return -1, -1
    if size == getattr(config, "sliding_window", None):
        return (size - 1, 0) if causal else (size, size)
    if length > size:
        raise NotImplementedError(
            f"Rafter has no chunked attention, so it takes {size} tokens of this model and not "
            f"{length}; {ELSEWHERE}"
        )
    return -1, -1


def _refuse_looking_ahead(sees: Callable[..., torch.Tensor], positions: torch.Tensor) -> None:
    """Some models let the tokens of an image or a prefix all see each other."""
    message = f"Rafter has no mask that is causal in part only; {ELSEWHERE}"
    ahead = sees(positions[:, :-1], positions[:, 1:]).any()
    if not _can_read(ahead):
        torch._assert_async(~ahead, message)
    elif ahead:
        raise NotImplementedError(message)


def _packed_offsets(sees: Callable[..., torch.Tensor], positions: torch.Tensor) -> torch.Tensor:
    """A sequence starts at each token that does not see the one before it."""
    continues = sees(positions[:, 1:], positions[:, :-1]).expand(len(positions), -1)
    starts = torch.nn.functional.pad(~continues, (1, 0), value=True).flatten()
    tokens = len(starts)
    if _can_read(starts) or torch.compiler.is_compiling():
        found = starts.nonzero()
    else:  # A CUDA graph needs room for as many sequences as there could be.
        found = starts.nonzero_static(size=tokens, fill_value=tokens)
    return torch.nn.functional.pad(found.flatten(), (0, 1), value=tokens).int()


def _with_padding(mask: Mask, real: torch.Tensor, end: Any, query_count: int) -> Mask:
    """`real` [batch, keys] marks the keys that are no padding. The last query is at `end` - 1."""
    slots = torch.arange(real.shape[1], device=real.device)
    written = slots < end
    real = real & written
    counts = real.sum(1, dtype=torch.int32)
    if _can_read(real):
        starts = real.int().argmax(1).int()
        in_one_run = (slots >= starts[:, None]) & (slots < (starts + counts)[:, None])
        facts = ((real == written).all(), (real == in_one_run).all(), (starts == 0).all())
        unpadded, gapless, from_zero = torch.stack(facts).tolist()
        if unpadded:
            return mask
        if gapless and mask.causal:  # Padding on the right is ahead of every query that counts.
            shifted = mask._replace(key_starts=starts, key_counts=(end - starts).int())
            return mask if from_zero else shifted
        if gapless and mask.window == (-1, -1):
            return mask._replace(key_starts=None if from_zero else starts, key_counts=counts)

    # Real keys go to the front and real queries to the back, where the diagonal joins them.
    query_order = None
    if mask.causal or mask.window != (-1, -1):
        query_slots = torch.arange(query_count, device=real.device) + (end - query_count)
        query_order = real[:, query_slots].byte().argsort(dim=1, stable=True)
    key_order = (~real).byte().argsort(dim=1, stable=True)
    return mask._replace(key_counts=counts, key_order=key_order, query_order=query_order)


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: torch.Tensor | Mask | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    config: Any = None,
    device: Any = "cpu",
    **hints: Any,
) -> Mask:
    """An AttentionMaskInterface function. A static cache gives q_offset as a tensor."""
    if isinstance(attention_mask, Mask):  # generate has made it already.
        return attention_mask
    if use_vmap:
        raise NotImplementedError(f"Rafter cannot apply a model's own mask function; {ELSEWHERE}")
    causal = "allow_is_bidirectional_skip" not in hints
    window = _window(causal, local_size, config, kv_offset + kv_length)
    mask = Mask(causal, window, kv_length)

    overlaid = mask_function is not causal_mask_function and not hints.get("allow_is_causal_skip")
    if causal and overlaid and q_length > 1:
        rows = torch.arange(batch_size, device=device)[:, None]
        positions = (torch.arange(q_length, device=device) + q_offset).expand(batch_size, -1)

        def sees(queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
            return mask_function(rows, rows.new_zeros(()), queries, keys)  # type: ignore[no-any-return]

        _refuse_looking_ahead(sees, positions)
        if attention_mask is None and q_length == kv_length:
            return mask._replace(offsets=_packed_offsets(sees, positions))

    end = q_offset + (q_length - kv_offset) if causal else kv_length
    if isinstance(end, torch.Tensor):
        mask = mask._replace(key_counts=end.int().repeat(batch_size))
    elif end != kv_length:
        counts = torch.full((batch_size,), end, dtype=torch.int32, device=device)
        mask = mask._replace(key_counts=counts)
    if attention_mask is None:
        return mask
    real = attention_mask[:, kv_offset : kv_offset + kv_length].expand(batch_size, -1)
    real = torch.nn.functional.pad(real, (0, kv_length - real.shape[1]))
    return _with_padding(mask, real, end, q_length)
