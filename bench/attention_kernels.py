"""The attention kernels that are compared: their operands, their calls and their checks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from harness import Contender, copies_for, device
from torch.nn.attention import SDPBackend, sdpa_kernel

import rafter

PAGE_SIZE = 16
CHECKED_ROWS = 64
FP8 = torch.float8_e4m3fn
FP8_DESCALE = 1 / 32  # Normal values then use E4M3's range without saturating.

Operands = tuple[torch.Tensor, ...]  # q, k and v as [batch, length, heads, dim]


class Case(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    length: int
    dim: int
    causal: bool = False
    decode: bool = False  # One query for each sequence.
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        kind = "decode" if self.decode else "causal" if self.causal else "full"
        dtype = ", FP16" if self.dtype == torch.float16 else ""
        sizes = f"{self.batch}, {self.heads}/{self.kv_heads}, {self.length}, {self.dim}"
        return f"{sizes}, {kind}{dtype}"

    @property
    def queries(self) -> int:
        return 1 if self.decode else self.length

    @property
    def kv_bytes(self) -> int:
        return 4 * self.batch * self.length * self.kv_heads * self.dim

    @property
    def flops(self) -> float:
        full = 4 * self.batch * self.heads * self.queries * self.length * self.dim
        return full / 2 if self.causal else full


def plain_attention(
    operands: Operands, hidden: torch.Tensor | None, fp8: bool = False
) -> torch.Tensor:
    """Two products around a softmax, in the operands' dtype. `fp8` rounds the weights too."""
    q, k, v = (x.transpose(1, 2) for x in operands)
    grouped = (q * q.shape[-1] ** -0.5).reshape(*k.shape[:2], -1, q.shape[-1])
    scores = grouped @ k.mT
    if hidden is not None:
        scores.view(*q.shape[:3], -1).masked_fill_(hidden, -torch.inf)
    weights = scores.softmax(-1)
    if fp8:
        largest = weights.amax(-1, keepdim=True)
        weights = (weights / largest).to(FP8).to(weights.dtype) * largest
    return torch.matmul(weights, v).view(q.shape).transpose(1, 2)


def hidden_keys(case: Case, rows: torch.Tensor) -> torch.Tensor | None:
    return torch.arange(case.length, device=rows.device) > rows[:, None] if case.causal else None


def _error_share(case: Case, out: torch.Tensor, operands: Operands) -> float:
    """The largest error on sampled rows of the last sequence, over twice plain PyTorch's."""
    rows = torch.linspace(0, case.queries - 1, min(case.queries, CHECKED_ROWS), device=out.device)
    rows = rows.long()
    q, k, v = (x[-1:].double() * (FP8_DESCALE if x.dtype == FP8 else 1) for x in operands)
    sample, hidden, fp8 = (q[:, rows], k, v), hidden_keys(case, rows), operands[0].dtype == FP8
    exact = plain_attention(sample, hidden)
    rounded = tuple(x.to(torch.float32 if fp8 else case.dtype) for x in sample)
    plain = plain_attention(rounded, hidden, fp8).to(case.dtype)
    if not out.isfinite().all():
        return torch.inf
    return float((out[-1:, rows] - exact).abs().max() / (2 * (plain - exact).abs().max()))


def _to_fp8(x: torch.Tensor) -> torch.Tensor:
    return (x / FP8_DESCALE).to(FP8)


def _rafter(
    case: Case, operands: Sequence[Operands], backend: str | None = None
) -> Callable[[int], torch.Tensor]:
    names = ("q_descale", "k_descale", "v_descale")
    descales = {n: FP8_DESCALE for n, x in zip(names, operands[0], strict=True) if x.dtype == FP8}
    options: dict[str, Any] = {"causal": case.causal, "backend": backend, **descales}
    if not case.decode:
        return lambda i: rafter.attention(*operands[i], **options)

    order = torch.randperm(case.batch * case.length // PAGE_SIZE, device=device())
    options["page_table"] = order.argsort().view(case.batch, -1).int()
    options["kv_lens"] = torch.full((case.batch,), case.length, dtype=torch.int32, device=device())

    def pages(cache: torch.Tensor) -> torch.Tensor:
        by_page = cache.view(-1, PAGE_SIZE, case.kv_heads, case.dim)
        return by_page.view(torch.int32)[order].view(cache.dtype)

    shuffled = [(q, pages(k), pages(v)) for q, k, v in operands]
    return lambda i: rafter.attention(*shuffled[i], **options)


def sdpa(
    case: Case, operands: Sequence[Operands], backend: SDPBackend
) -> Callable[[int], torch.Tensor]:
    def run(i: int) -> torch.Tensor:
        q, k, v = (x.transpose(1, 2) for x in operands[i])
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=case.causal, enable_gqa=case.heads != case.kv_heads
            ).transpose(1, 2)

    return run


def contenders(case: Case, ours: Sequence[str]) -> list[Contender]:
    """The peers, each in both memory layouts, and those of Rafter's kernels that `ours` names."""
    q_shape = (case.batch, case.queries, case.heads, case.dim)
    kv_shape = (case.batch, case.length, case.kv_heads, case.dim)
    q_bytes = 2 * torch.Size(q_shape).numel()
    copies = copies_for(q_bytes + case.kv_bytes)
    fp8_copies = copies_for((q_bytes + case.kv_bytes) / 2) if "rafter-fp8" in ours else 0
    shapes = (q_shape, kv_shape, kv_shape)
    values = [
        tuple(torch.randn(shape, dtype=case.dtype, device=device()) for shape in shapes)
        for _ in range(max(copies, fp8_copies))
    ]
    bshd = values[:copies]
    bhsd = [tuple(x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv) for qkv in bshd]
    fp8: list[Operands] = [
        (q if case.decode else _to_fp8(q), _to_fp8(k), _to_fp8(v))
        for q, k, v in values[:fp8_copies]
    ]
    hidden = hidden_keys(case, torch.arange(case.queries, device=device()))

    def entry(name: str, run: Callable[[int], torch.Tensor], used: list[Operands]) -> Contender:
        return Contender(name, run, len(used), lambda out, i: _error_share(case, out, used[i]))

    entries = []
    for name in ours:
        used = fp8 if name == "rafter-fp8" else bshd
        backend = "sm80" if name == "rafter-sm80" and device() == "cuda" else None
        entries.append(entry(name, _rafter(case, used, backend), used))
    for peer, kind in (
        ("cudnn", SDPBackend.CUDNN_ATTENTION),
        ("flash", SDPBackend.FLASH_ATTENTION),
    ):
        for layout, used in (("bshd", bshd), ("bhsd", bhsd)):
            entries.append(entry(f"{peer}/{layout}", sdpa(case, used, kind), used))
    # In a long prefill, plain attention's scores flush the cache by themselves.
    scores_bytes = 2 * case.batch * case.heads * case.queries * case.length
    plain_operands = bhsd[: copies_for(scores_bytes)]
    entries.append(
        entry("plain", lambda i: plain_attention(plain_operands[i], hidden), plain_operands)
    )
    return entries
