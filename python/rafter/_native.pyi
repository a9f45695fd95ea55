"""The C extension."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

# (codes, scales, global_scale, format, scale_layout)
Quantized: TypeAlias = tuple[Any, Any, Any, int, int]
# (selection_bias, expert_scales, top_k, score, renormalize, groups, top_groups, routed_scale)
Routing: TypeAlias = tuple[Any, Any, int, int, bool, int, int, float]
# (gate_up, down, gate_up_bias, down_bias, activation, interleaved)
Weights: TypeAlias = tuple[Any, Any, Any, Any, int, bool]
# (x, out, experts, shared, shared_gate, flags, backend)
Layer: TypeAlias = tuple[Any, Any, Weights, Weights | None, Any, int, str | None]
# The same with the handle of expert parallelism.
ParallelLayer: TypeAlias = tuple[*Layer, object]
# The same with None for that handle, and then the routed and the shared preactivations.
TrainedLayer: TypeAlias = tuple[*Layer, None, Any, Any]
# (rank, ranks, experts, top_k, hidden, max_tokens, chunks, reserved_sms, timeout_ms)
ParallelConfig: TypeAlias = tuple[int, ...]
# (address, bytes, dtype, shape)
Memory: TypeAlias = tuple[int, int, str, tuple[int, ...]]

VERSION: str
NVFP4: int
MXFP4: int
FP8: int
NVFP4_BLOCK: int
MXFP4_BLOCK: int
SCALES_ROW_MAJOR: int
SCALES_TILED: int
ATTENTION_CAUSAL: int
ATTENTION_WINDOW_LEFT: int
ATTENTION_WINDOW_RIGHT: int
ATTENTION_SCALE: int
ATTENTION_TOP_LEFT: int
MOE_WEIGHT_ON_INPUT: int
SCORES: dict[str, int]
ACTIVATIONS: dict[str, int]

def gemm(
    x: Any, w: Any, out: Any, scale: Any, bias: Any, group_ends: Any, backend: str | None, /
) -> None: ...
def gemm_backward(
    x: Any,
    w: Any,
    scale: Any,
    group_ends: Any,
    d_out: Any,
    d_x: Any,
    d_w: Any,
    d_bias: Any,
    backend: str | None,
    /,
) -> None: ...
def attention(
    tensors: tuple[Any, ...],  # In the order of rafter_attention_args.
    flags: int,
    scale: float,
    softcap: float,
    window_left: int,
    window_right: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    splits: int,
    backend: str | None,
    /,
) -> None: ...
def attention_backward(
    forward: tuple[Any, ...],  # The arguments of attention.
    gradients: tuple[Any, ...],  # In the order of rafter_attention_backward_args.
    deterministic: bool,
    /,
) -> None: ...
def route(
    logits: Any, routing: Routing, ids: Any, weights: Any, backend: str | None, /
) -> None: ...
def experts(layer: Layer | ParallelLayer | TrainedLayer, ids: Any, weights: Any, /) -> None: ...
def moe(
    layer: Layer | ParallelLayer | TrainedLayer,
    router: Any,
    router_bias: Any,
    router_input: Any,
    routing: Routing,
    ids: Any,
    weights: Any,
    logits: Any = None,
    /,
) -> None: ...

# Each takes its forward function's arguments, and the gradients by name, such as "d_shared_down".
def route_backward(
    forward: tuple[Any, ...], gradients: dict[str, Any], in_place: bool, /
) -> None: ...
def experts_backward(
    forward: tuple[Any, ...], gradients: dict[str, Any], in_place: bool, /
) -> None: ...
def moe_backward(
    forward: tuple[Any, ...], gradients: dict[str, Any], in_place: bool, /
) -> None: ...
def quantize(
    x: Any, out: Quantized, backend: str | None, compute_global_scale: bool, /
) -> None: ...
def dequantize(x: Quantized, out: Any, backend: str | None, /) -> None: ...
def convert_scales(x: Quantized, out: Quantized, backend: str | None, /) -> None: ...

# This rank's first expert, the next rank's, and the size of a symmetric buffer.
def parallel_layout(config: ParallelConfig, /) -> tuple[int, int, int]: ...

# `gpu` is -1 for the host, and `transport` a communicator's address or a list of the buffers'.
def parallel_create(
    config: ParallelConfig, gpu: int, transport: int | list[int], buffer_size: int, owner: object, /
) -> object: ...
def parallel_check(handle: object, /) -> None: ...

# Whether PyTorch must see a call with these arguments.
def is_observed(args: tuple[Any, ...], kwargs: dict[str, Any], /) -> bool: ...

# A new contiguous PyTorch tensor on the device of `like`, or None if that takes torch.empty.
def empty(like: Any, shape: Sequence[int], dtype: Any, /) -> Any: ...

# For an operator that has one, what takes (args, kwargs) and gives its result, or None to decline.
# It declines every call that is_observed.
def shortcut(
    name: str, positional_names: tuple[str, ...], defaults: dict[str, Any], /
) -> Callable[[tuple[Any, ...], dict[str, Any]], Any] | None: ...

# The owner of the mapping, and each tensor's name, format (0 if plain) and parts.
def open_checkpoint(
    path: bytes, /
) -> tuple[object, list[tuple[str, int, tuple[Memory | None, ...]]]]: ...
