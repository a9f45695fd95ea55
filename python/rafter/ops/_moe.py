"""torch.ops.rafter.route, experts and moe. The last always gives its routing."""

from functools import partial
from inspect import unwrap
from typing import Any

from rafter import _moe
from rafter.ops._operator import Operator, refuse_tracked
from rafter.ops._out import deliver
from rafter.ops._schema import as_tensor

ROUTING_OPTIONS = """str score='softmax', bool renormalize=True, Tensor? selection_bias=None,
    int groups=0, int top_groups=0, float routed_scale=1.0, Tensor? expert_scales=None"""
EXPERT_OPTIONS = """str activation='swiglu', Tensor? gate_up_bias=None, Tensor? down_bias=None,
    bool interleaved=False, bool weight_on_input=False, Operand? shared_gate_up=None,
    Operand? shared_down=None, Tensor? shared_gate_up_bias=None, Tensor? shared_down_bias=None,
    Tensor? shared_gate=None"""

ROUTE = Operator(
    "route",
    f"""(Tensor logits, int top_k, {ROUTING_OPTIONS}, str? backend=None)
    -> (Tensor ids, Tensor weights)""",
    unwrap(_moe.route),
    lambda call: _moe.allocate_routing(call.logits, call.top_k),
)
EXPERTS = Operator(
    "experts",
    f"""(Tensor x, Operand gate_up, Operand down, Tensor ids, Tensor weights, {EXPERT_OPTIONS},
    str? backend=None) -> (Tensor out)""",
    unwrap(_moe.experts),
    lambda call: call.x.new_empty(call.x.shape),
)
MOE = Operator(
    "moe",
    f"""(Tensor x, Tensor router, Operand gate_up, Operand down, int top_k,
    Tensor? router_bias=None, Tensor? router_input=None, {ROUTING_OPTIONS}, {EXPERT_OPTIONS},
    str? backend=None) -> (Tensor out, Tensor ids, Tensor weights)""",
    partial(unwrap(_moe.moe), return_routing=True),
    lambda call: (call.x.new_empty(call.x.shape), *_moe.allocate_routing(call.x, call.top_k)),
)


def route(logits: Any, top_k: int, *, out: Any = None, **options: Any) -> Any:
    if out is None:
        return ROUTE(logits=logits, top_k=top_k, **options)
    _moe.check_pair(out)
    refuse_tracked("route", *out, logits, *options.values())
    ids, weights = ROUTE(logits=logits, top_k=top_k, **options)
    return (
        deliver(out[0], ids.to(as_tensor("ids", out[0]).dtype)),
        deliver(out[1], weights.to(as_tensor("weights", out[1]).dtype)),
    )


def experts(
    x: Any, gate_up: Any, down: Any, ids: Any, weights: Any, *, out: Any = None, **options: Any
) -> Any:
    if out is not None:
        refuse_tracked("experts", out, x, gate_up, down, weights, *options.values())
    result = EXPERTS(x=x, gate_up=gate_up, down=down, ids=ids, weights=weights, **options)
    return deliver(out, result)


def moe(
    x: Any,
    router: Any,
    gate_up: Any,
    down: Any,
    top_k: int,
    *,
    return_routing: bool = False,
    out: Any = None,
    **options: Any,
) -> Any:
    if out is not None:
        refuse_tracked("moe", out, x, router, gate_up, down, *options.values())
    result, ids, weights = MOE(
        x=x, router=router, gate_up=gate_up, down=down, top_k=top_k, **options
    )
    result = deliver(out, result)
    return (result, ids, weights) if return_routing else result
