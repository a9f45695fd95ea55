"""torch.ops.rafter.attention_backward, and the formula that gives attention its gradient."""

from typing import Any

import torch

from rafter import _native
from rafter._attention import native_scoring
from rafter.ops._attention import ATTENTION
from rafter.ops._operator import Call, Needed, Operator


def _allocate(call: Call) -> tuple[torch.Tensor, ...]:
    dq, dk, dv = (x.new_empty(x.shape) for x in (call.q, call.k, call.v))
    sinks = call.sinks
    return dq, dk, dv, call.q.new_empty(0) if sinks is None else sinks.new_empty(sinks.shape)


def _run(**arguments: Any) -> tuple[torch.Tensor, ...]:
    call = Call(**arguments)
    dq, dk, dv, d_sinks = _allocate(call)
    operands = (call.q, call.k, call.v, call.out, call.lse, call.sinks)
    lengths = (call.cu_seqlens_q, call.cu_seqlens_k, call.kv_lens, call.page_table)
    forward = (
        (*operands, *lengths, None, None, None),
        *native_scoring(call.causal, call.top_left, call.window, call.scale, call.softcap),
        call.max_seqlen_q or 0,
        call.max_seqlen_k or 0,
        0,
        call.backend,
    )
    gradients = (call.d_out, call.d_lse, dq, dk, dv, None if call.sinks is None else d_sinks)
    # Asked here and not in the formula, so that a compiled graph follows the setting too.
    deterministic = call.deterministic or torch.are_deterministic_algorithms_enabled()
    _native.attention_backward(forward, gradients, deterministic)
    return dq, dk, dv, d_sinks


_BACKWARD = Operator(
    "attention_backward",
    """(Tensor d_out, Tensor? d_lse, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse,
    bool causal=False, Factor? scale=None, SymInt[2] window=[-1, -1], float softcap=0.0,
    Tensor? sinks=None, Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None,
    SymInt? max_seqlen_q=None, SymInt? max_seqlen_k=None, Tensor? kv_lens=None,
    Tensor? page_table=None, bool top_left=False, str? backend=None, bool deterministic=False)
    -> (Tensor dq, Tensor dk, Tensor dv, Tensor d_sinks)""",
    _run,
    _allocate,
)
_FORWARD_ONLY = ("q_descale", "k_descale", "v_descale", "splits", "out_dtype")


@ATTENTION.gradient(results=("out", "lse"))
def _gradient(
    call: Call, _needed: Needed, d_out: torch.Tensor | None, d_lse: torch.Tensor | None
) -> dict[str, torch.Tensor | None]:
    arguments = {name: value for name, value in vars(call).items() if name not in _FORWARD_ONLY}
    if d_out is None:
        d_out = call.out.new_zeros(()).expand_as(call.out)
    gradients = _BACKWARD(d_out=d_out, d_lse=d_lse, **arguments)
    return dict(zip(("q", "k", "v", "sinks"), gradients, strict=True))
