"""The mixture-of-experts layer, and its routing and its experts alone."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from rafter import _arrays, _native
from rafter._arrays import Array
from rafter._dispatch import dispatched
from rafter._quantized import QuantizedTensor, operand_of

if TYPE_CHECKING:
    from rafter._native import Routing, Weights

Score: TypeAlias = Literal["softmax", "sigmoid"]
Activation: TypeAlias = Literal["swiglu", "geglu", "clamped_swiglu", "relu2"]
Weight: TypeAlias = "Array | QuantizedTensor"

_SMALLEST_FLOAT32 = 2.0**-149


def _enumerator(name: str, value: str, known: dict[str, int]) -> int:
    if value not in known:
        raise ValueError(f"{name} is {value!r}; it must be one of {tuple(known)}")
    return known[value]


def native_routing(
    top_k: int,
    score: Score,
    renormalize: bool,
    selection_bias: Array | None,
    expert_scales: Array | None,
    groups: int,
    top_groups: int,
    routed_scale: float,
) -> Routing:
    if operator.index(top_k) < 1:
        raise ValueError(f"top_k is {top_k}; it must be at least 1")
    if abs(routed_scale) < _SMALLEST_FLOAT32:  # The C API would read 0 as its default, 1.
        raise ValueError(f"routed_scale is {routed_scale}; it must not be 0")
    kind = _enumerator("score", score, _native.SCORES)
    return selection_bias, expert_scales, top_k, kind, renormalize, groups, top_groups, routed_scale


def check_pair(out: object) -> None:
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        raise TypeError(f"out has type {type(out).__name__}; it must be the pair (ids, weights)")


def allocate_routing(tokens: Array, top_k: int, out: Any = (None, None)) -> tuple[Array, Array]:
    shape = (*tokens.shape[:-1], top_k)
    ids = _arrays.output(tokens, shape, None, "int64", out[0])
    return ids, _arrays.output(tokens, shape, None, "float32", out[1])


def check_tokens(name: str, array: Array, x: Array) -> None:
    """The C API sees flattened tokens, so it cannot tell [2, 3, k] from [3, 2, k]."""
    shape = _arrays.adopt(name, array).shape
    if len(shape) > 2 and x.ndim > 2 and shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"{name} has shape {list(shape)}; before its last dimension it must have x's "
            f"{list(x.shape[:-1])}, or their product"
        )


def native_weights(
    prefix: str,
    gate_up: Weight,
    down: Weight,
    gate_up_bias: Array | None,
    down_bias: Array | None,
    activation: Activation,
    interleaved: bool,
) -> Weights:
    operands = operand_of(prefix + "gate_up", gate_up), operand_of(prefix + "down", down)
    kind = _enumerator("activation", activation, _native.ACTIVATIONS)
    return (*operands, gate_up_bias, down_bias, kind, interleaved)


def native_shared(
    gate_up: Weight | None,
    down: Weight | None,
    gate_up_bias: Array | None,
    down_bias: Array | None,
    activation: Activation,
    interleaved: bool,
) -> Weights | None:
    if gate_up is None and down is None and gate_up_bias is None and down_bias is None:
        return None
    return native_weights(
        "shared_", gate_up, down, gate_up_bias, down_bias, activation, interleaved
    )


@dispatched
def route(
    logits: Array,
    top_k: int,
    *,
    score: Score = "softmax",
    renormalize: bool = True,
    selection_bias: Array | None = None,
    groups: int = 0,
    top_groups: int = 0,
    routed_scale: float = 1.0,
    expert_scales: Array | None = None,
    out: tuple[Array, Array] | None = None,
    backend: str | None = None,
) -> tuple[Array, Array]:
    """Each token's experts, best first, and their weights: int64 and float32 [..., top_k].

    It computes in float32. A tie goes to the lower id, and the ids are always distinct.

    Args:
        logits: [..., E]; float32, float16 or bfloat16.
        score: "softmax" over all experts, or "sigmoid".
        renormalize: Divides the chosen scores by their sum.
        selection_bias: [E]; added to the scores for choosing, but not to the weights.
        groups: With top_groups, the experts form equal runs, ranked by the sum of their two best
            scores, and only the best runs are chosen from.
        routed_scale: Multiplies every weight.
        expert_scales: [E]; multiplies each expert's weight.
        out: (ids, weights) to overwrite: int32 or int64, and any of the dtypes of logits.
    """
    logits = _arrays.adopt("logits", logits)
    routing = native_routing(
        top_k, score, renormalize, selection_bias, expert_scales, groups, top_groups, routed_scale
    )
    if out is None:
        ids, weights = allocate_routing(logits, top_k)
    else:
        check_pair(out)
        ids, weights = allocate_routing(logits, top_k, out)
    _native.route(logits, routing, ids, weights, backend)
    return ids, weights


@dispatched
def experts(
    x: Array,
    gate_up: Weight,
    down: Weight,
    ids: Array,
    weights: Array,
    *,
    activation: Activation = "swiglu",
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    interleaved: bool = False,
    weight_on_input: bool = False,
    shared_gate_up: Weight | None = None,
    shared_down: Weight | None = None,
    shared_gate_up_bias: Array | None = None,
    shared_down_bias: Array | None = None,
    shared_gate: Array | None = None,
    out: Array | None = None,
    backend: str | None = None,
) -> Array:
    """For each token, the weighted sum of its experts' outputs, plus any shared expert's.

    An expert is down @ activation(gate_up @ x + gate_up_bias) + down_bias. No token is dropped,
    and nothing synchronises, so one captured graph serves any routing.

    Args:
        x: [..., H]; float16 or bfloat16.
        gate_up: [E, 2I, H] with the gate's rows first; in x's dtype, or quantised.
        down: [E, H, I]; likewise. Dense weights may be transposed views.
        ids: [..., k]; int32 or int64. One outside [0, E) is skipped.
        weights: [..., k].
        activation: "swiglu", "geglu" (tanh), gpt-oss's "clamped_swiglu", or "relu2", which has no
            gate, so that gate_up is [E, I, H].
        gate_up_bias: [E, 2I]. down_bias is [E, H].
        interleaved: The gate's rows are the even ones.
        weight_on_input: A weight scales its expert's input instead, as in Llama 4.
        shared_gate_up: With shared_down and their biases, an expert without E that every token
            takes. Its activation and order of rows are those of the others.
        shared_gate: [H] or [1, H]; scales the shared expert by sigmoid(x . shared_gate).
    """
    x = _arrays.adopt("x", x)
    check_tokens("ids", ids, x)
    check_tokens("weights", weights, x)
    routed = native_weights("", gate_up, down, gate_up_bias, down_bias, activation, interleaved)
    shared = native_shared(
        shared_gate_up, shared_down, shared_gate_up_bias, shared_down_bias, activation, interleaved
    )
    result = _arrays.output(x, x.shape, None, None, out)
    flags = _native.MOE_WEIGHT_ON_INPUT if weight_on_input else 0
    layer = (x, result, routed, shared, shared_gate, flags, backend)
    _native.experts(layer, ids, weights)
    return result if out is None else out


@dispatched
def moe(
    x: Array,
    router: Array,
    gate_up: Weight,
    down: Weight,
    top_k: int,
    *,
    router_bias: Array | None = None,
    router_input: Array | None = None,
    return_routing: bool = False,
    score: Score = "softmax",
    renormalize: bool = True,
    selection_bias: Array | None = None,
    groups: int = 0,
    top_groups: int = 0,
    routed_scale: float = 1.0,
    expert_scales: Array | None = None,
    activation: Activation = "swiglu",
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    interleaved: bool = False,
    weight_on_input: bool = False,
    shared_gate_up: Weight | None = None,
    shared_down: Weight | None = None,
    shared_gate_up_bias: Array | None = None,
    shared_down_bias: Array | None = None,
    shared_gate: Array | None = None,
    out: Array | None = None,
    backend: str | None = None,
) -> Any:
    """`route` on the float32 logits x @ router.T + router_bias, then `experts`, in one call.

    It takes the keywords of both.

    Args:
        router: [E, H]; float32, or in x's dtype.
        router_bias: [E].
        router_input: [..., R]; what the router, then [E, R], sees in place of x.
        return_routing: Returns (output, ids, weights).
    """
    x = _arrays.adopt("x", x)
    if router_input is not None:
        check_tokens("router_input", router_input, x)
    routing = native_routing(
        top_k, score, renormalize, selection_bias, expert_scales, groups, top_groups, routed_scale
    )
    routed = native_weights("", gate_up, down, gate_up_bias, down_bias, activation, interleaved)
    shared = native_shared(
        shared_gate_up, shared_down, shared_gate_up_bias, shared_down_bias, activation, interleaved
    )
    result = _arrays.output(x, x.shape, None, None, out)
    flags = _native.MOE_WEIGHT_ON_INPUT if weight_on_input else 0
    layer = (x, result, routed, shared, shared_gate, flags, backend)
    ids, weights = allocate_routing(x, top_k) if return_routing else (None, None)
    _native.moe(layer, router, router_bias, router_input, routing, ids, weights)
    if out is not None:
        result = out
    return (result, ids, weights) if return_routing else result
