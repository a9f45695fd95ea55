"""torch.ops.rafter.attention. It always gives the LSE, which the backward pass needs."""

from functools import partial
from inspect import unwrap
from typing import Any

import torch

from rafter import _attention
from rafter.ops._operator import Operator, refuse_tracked
from rafter.ops._out import deliver, dtype_for

ATTENTION = Operator(
    "attention",
    """(Tensor q, Tensor k, Tensor v, bool causal=False, Factor? scale=None,
    SymInt[2] window=[-1, -1], float softcap=0.0, Tensor? sinks=None, Tensor? cu_seqlens_q=None,
    Tensor? cu_seqlens_k=None, SymInt? max_seqlen_q=None, SymInt? max_seqlen_k=None,
    Tensor? kv_lens=None, Tensor? page_table=None, Factor? q_descale=None, Factor? k_descale=None,
    Factor? v_descale=None, bool top_left=False, int splits=0, ScalarType? out_dtype=None,
    str? backend=None, bool deterministic=False) -> (Tensor out, Tensor lse)""",
    partial(unwrap(_attention.attention), return_lse=True),
    lambda call: _attention.allocate(call.q, call.v, True, call.out_dtype, None),
)


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    return_lse: bool = False,
    out_dtype: Any = None,
    out: Any = None,
    **options: Any,
) -> Any:
    if out is not None:
        refuse_tracked("attention", out, q, k, v, *options.values())
    result, lse = ATTENTION(q=q, k=k, v=v, out_dtype=dtype_for(out, out_dtype), **options)
    starts = options.get("cu_seqlens_q")
    if out is not None and starts is not None and out.shape == result.shape:
        rows = torch.arange(len(result), device=result.device)[:, None, None]
        result = torch.where((starts[0] <= rows) & (rows < starts[-1]), result, out)
    result = deliver(out, result)
    return (result, lse) if return_lse else result
