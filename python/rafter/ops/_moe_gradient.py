"""The gradients of route, experts and moe.

Where one is wanted, experts and moe run as operators that also return what their backward pass
needs: the first product's results, and the routing.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from rafter import _moe, _native
from rafter._quantized import QuantizedTensor
from rafter.ops._linear_gradient import empty_gradient, is_trainable
from rafter.ops._moe import EXPERT_OPTIONS, EXPERTS, MOE, ROUTE, ROUTING_OPTIONS
from rafter.ops._operator import Call, Needed, Operator

Gradients = dict[str, torch.Tensor | None]

_MATRICES = ("gate_up", "down", "shared_gate_up", "shared_down")
_OF_LAYER = ("x", *_MATRICES, *(name + "_bias" for name in _MATRICES), "shared_gate")
_OF_EXPERTS = (*_OF_LAYER, "weights")
_OF_MOE = (*_OF_LAYER, "router", "router_bias", "router_input", "expert_scales")
_OF_ROUTE = ("logits", "expert_scales")
_KEPT = ("preactivations", "shared_preactivations")

_EXPERTS_OPERANDS = "Tensor x, Operand gate_up, Operand down, Tensor ids, Tensor weights"
_EXPERTS_OPTIONS = f"{EXPERT_OPTIONS}, str? backend=None"
_MOE_OPERANDS = "Tensor x, Tensor router, Operand gate_up, Operand down, int top_k"
_MOE_OPTIONS = (
    f"Tensor? router_bias=None, Tensor? router_input=None, {ROUTING_OPTIONS}, {_EXPERTS_OPTIONS}"
)


def _tensors(names: Iterable[str], prefix: str = "") -> str:
    return ", ".join(f"Tensor {prefix}{name}" for name in names)


def _has_fp8(call: Call) -> bool:
    return any(
        weight.format == "fp8" if isinstance(weight, QuantizedTensor) else not is_trainable(weight)
        for weight in (getattr(call, name) for name in _MATRICES)
        if weight is not None
    )


def _keeps_preactivations(call: Call) -> bool:
    """The cpu back end computes them again, and FP8 experts have no backward pass."""
    return call.x.device.type != "cpu" and not _has_fp8(call)


def _allocate_kept(call: Call, top_k: int) -> Iterable[torch.Tensor]:
    tokens = math.prod(call.x.shape[:-1])
    for rows, weight in ((tokens * top_k, call.gate_up), (tokens, call.shared_gate_up)):
        kept = weight is not None and len(weight.shape) > 1 and _keeps_preactivations(call)
        yield call.x.new_empty((rows, weight.shape[-2]) if kept else 0)


def _native_layer(call: Call, out: torch.Tensor | None) -> Any:
    kind = call.activation, call.interleaved
    routed = call.gate_up, call.down, call.gate_up_bias, call.down_bias
    shared = call.shared_gate_up, call.shared_down, call.shared_gate_up_bias, call.shared_down_bias
    return (
        call.x,
        out,
        _moe.native_weights("", *routed, *kind),
        _moe.native_shared(*shared, *kind),
        call.shared_gate,
        _native.MOE_WEIGHT_ON_INPUT if call.weight_on_input else 0,
        call.backend,
        None,
        *(kept if kept.ndim == 2 else None for kept in (getattr(call, name) for name in _KEPT)),
    )


def _native_routing(call: Call) -> Any:
    scoring = call.score, call.renormalize, call.selection_bias, call.expert_scales
    return _moe.native_routing(
        call.top_k, *scoring, call.groups, call.top_groups, call.routed_scale
    )


def _native_route(call: Call, _out: None) -> tuple[Any, ...]:
    return call.logits, _native_routing(call), call.ids, None, call.backend


def _native_experts(call: Call, out: torch.Tensor | None) -> tuple[Any, ...]:
    _moe.check_tokens("ids", call.ids, call.x)
    _moe.check_tokens("weights", call.weights, call.x)
    return _native_layer(call, out), call.ids, call.weights


def _native_moe(call: Call, out: torch.Tensor | None) -> tuple[Any, ...]:
    if call.router_input is not None:
        _moe.check_tokens("router_input", call.router_input, call.x)
    router = call.router, call.router_bias, call.router_input, _native_routing(call)
    return _native_layer(call, out), *router, call.ids, call.weights, call.logits


def _allocate_experts(call: Call) -> tuple[torch.Tensor, ...]:
    top_k = call.ids.shape[-1] if call.ids.ndim else 0
    return call.x.new_empty(call.x.shape), *_allocate_kept(call, top_k)


def _run_experts(**arguments: Any) -> tuple[torch.Tensor, ...]:
    out, *kept = results = _allocate_experts(Call(**arguments))
    call = Call(**arguments, **dict(zip(_KEPT, kept, strict=True)))
    _native.experts(*_native_experts(call, out))
    return results


_MOE_KEPT = ("ids", "weights", "logits", *_KEPT)


def _allocate_moe(call: Call) -> tuple[torch.Tensor, ...]:
    x = call.x
    _native_routing(call)  # It refuses a top_k that nothing could be allocated for.
    logits = x.new_empty(math.prod(x.shape[:-1]), *call.router.shape[:1], dtype=torch.float32)
    routing = _moe.allocate_routing(x, call.top_k)
    return x.new_empty(x.shape), *routing, logits, *_allocate_kept(call, call.top_k)


def _run_moe(**arguments: Any) -> tuple[torch.Tensor, ...]:
    out, *kept = results = _allocate_moe(Call(**arguments))
    call = Call(**arguments, **dict(zip(_MOE_KEPT, kept, strict=True)))
    _native.moe(*_native_moe(call, out))
    return results


_TRAINED_EXPERTS = Operator(
    "experts_in_training",
    f"({_EXPERTS_OPERANDS}, {_EXPERTS_OPTIONS}) -> (Tensor out, {_tensors(_KEPT)})",
    _run_experts,
    _allocate_experts,
)
_TRAINED_MOE = Operator(
    "moe_in_training",
    f"({_MOE_OPERANDS}, {_MOE_OPTIONS}) -> (Tensor out, {_tensors(_MOE_KEPT)})",
    _run_moe,
    _allocate_moe,
)
EXPERTS.when_tracked(lambda **arguments: _TRAINED_EXPERTS(**arguments)[0])
MOE.when_tracked(lambda **arguments: _TRAINED_MOE(**arguments)[:3])


class _Backward:
    """torch.ops.rafter.`name`, whose results are the gradients of `differentiable`.

    Its argument `needed` names those to compute, with spaces between; the others are empty.
    """

    def __init__(
        self,
        name: str,
        parameters: str,
        differentiable: tuple[str, ...],
        native_forward: Callable[[Call, None], tuple[Any, ...]],
    ) -> None:
        self._differentiable, self._native_forward = differentiable, native_forward
        self._native = getattr(_native, name)
        signature = f"(str needed, {parameters}) -> ({_tensors(differentiable, 'of_')})"
        self._operator = Operator(name, signature, self._run, self._allocate)

    def _allocate(self, call: Call) -> tuple[torch.Tensor, ...]:
        return tuple(
            empty_gradient(getattr(call, name), keep_layout=name in _MATRICES)
            if name in call.needed.split()
            else call.ids.new_empty(0, dtype=torch.float32)
            for name in self._differentiable
        )

    def _run(self, in_place: bool = False, **arguments: Any) -> tuple[torch.Tensor, ...]:
        call = Call(**arguments)
        results = self._allocate(call)
        tensors = {name: value for name, value in arguments.items() if name.startswith("d_")}
        for name in call.needed.split():
            tensors["d_" + name] = results[self._differentiable.index(name)]
        self._native(self._native_forward(call, None), tensors, in_place)
        return results

    def __call__(self, call: Call, needed: Needed, **given: torch.Tensor | None) -> Gradients:
        names = [n for n in self._differentiable if n in needed and is_trainable(getattr(call, n))]
        arguments = {"needed": " ".join(names), **given, **vars(call)}
        if _frees_saved_tensors(arguments):
            results = self._run(in_place=True, **arguments)
        else:
            results = self._operator(**arguments)
        gradients: Gradients = {name: results[self._differentiable.index(name)] for name in names}
        return gradients | {"selection_bias": None}  # It only chooses, so its gradient is zero.


def _frees_saved_tensors(arguments: dict[str, Any]) -> bool:
    """Whether this backward pass is their last use, in an eager call that nothing traces."""
    return not (
        torch.compiler.is_compiling()
        or _native.is_observed((), arguments)
        or torch._C._autograd._get_current_graph_task_keep_graph()
    )


_ROUTE_BACKWARD = _Backward(
    "route_backward",
    f"Tensor d_weights, Tensor logits, Tensor ids, int top_k, {ROUTING_OPTIONS}, str? backend=None",
    _OF_ROUTE,
    _native_route,
)
_EXPERTS_BACKWARD = _Backward(
    "experts_backward",
    f"Tensor d_out, {_tensors(_KEPT)}, {_EXPERTS_OPERANDS}, {_EXPERTS_OPTIONS}",
    _OF_EXPERTS,
    _native_experts,
)
_MOE_BACKWARD = _Backward(
    "moe_backward",
    f"""Tensor d_out, Tensor? d_weights, Tensor? d_logits, {_tensors(_MOE_KEPT)}, {_MOE_OPERANDS},
    {_MOE_OPTIONS}""",
    _OF_MOE,
    _native_moe,
)


@ROUTE.gradient(results=("ids",))
def _route_gradient(call: Call, needed: Needed, _d_ids: None, d_weights: torch.Tensor) -> Gradients:
    return _ROUTE_BACKWARD(call, needed, d_weights=d_weights)


def _is_refused(call: Call, d_kept: Iterable[torch.Tensor | None]) -> bool:
    return _has_fp8(call) or any(gradient is not None for gradient in d_kept)


@_TRAINED_EXPERTS.gradient(results=_KEPT)
def _experts_gradient(
    call: Call, needed: Needed, d_out: torch.Tensor, *d_kept: torch.Tensor | None
) -> Gradients:
    return {} if _is_refused(call, d_kept) else _EXPERTS_BACKWARD(call, needed, d_out=d_out)


@_TRAINED_MOE.gradient(results=_MOE_KEPT)
def _moe_gradient(call: Call, needed: Needed, *of_results: torch.Tensor | None) -> Gradients:
    d_out, _, d_weights, d_logits, *d_kept = of_results
    if _is_refused(call, d_kept):
        return {}
    if d_out is None:
        d_out = call.x.new_zeros(()).expand_as(call.x)
    return _MOE_BACKWARD(call, needed, d_out=d_out, d_weights=d_weights, d_logits=d_logits)
