"""One rank's part of a mixture-of-experts layer."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from rafter import _arrays, _moe, _native
from rafter._moe import Activation, Score, Weight
from rafter._quantized import QuantizedTensor, from_parts
from rafter.parallel import _transports

if TYPE_CHECKING:
    from rafter._native import ParallelLayer

_Method = TypeVar("_Method", bound=Callable[..., Any])
_LONGEST_TIMEOUT = (2**31 - 1) // 1000


def _inference_only(method: _Method) -> _Method:
    @functools.wraps(method)
    def call(self: ExpertParallel, *args: Any, **kwargs: Any) -> Any:
        if _native.is_observed(args, kwargs):
            raise NotImplementedError(
                "an argument requires a gradient or is being traced, but expert parallelism has no "
                "backward pass and takes plain tensors; call it under torch.no_grad()"
            )
        return method(self, *args, **kwargs)

    return cast(_Method, torch.compiler.disable(call))  # type: ignore[no-untyped-call]


def _device_for(group: Any, device: torch.device | str | None) -> torch.device:
    chosen = torch.device(device or ("cuda" if _transports.has_nccl(group) else "cpu"))
    if chosen.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {chosen}; it must be a CUDA device or the CPU")
    if chosen.type == "cuda" and chosen.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return chosen


def _check_agreement(everyone: list[dict[str, object]]) -> None:
    for rank, terms in enumerate(everyone):
        for name, value in terms.items():
            if value != everyone[0][name]:
                raise RuntimeError(
                    f"{name} is {everyone[0][name]!r} on rank 0, but {value!r} on rank {rank}; "
                    "ranks must agree"
                )


def _quantized_shard(whole: QuantizedTensor, own: slice) -> QuantizedTensor:
    whole = whole.with_scale_layout("row_major")
    scales, factor = whole.scales, whole.global_scale
    if not isinstance(factor, float) and factor.ndim > 1 and len(factor) > 1:
        factor = factor[own]
    scales = None if scales is None else scales[own]
    return from_parts(whole.codes[own], scales, factor, whole.format, "row_major")


class ExpertParallel:
    """rafter.moe and rafter.experts, with the experts sharded over a group's ranks.

    All ranks make it together, and then make the same calls in the same order, each with its own
    tokens, of which it may have none. One serves every layer of its shape.

    Args:
        group: A process group; by default the whole world.
        experts: Of all ranks together.
        max_tokens: The most that one rank brings to one call.
        transport: "nccl", the default on a GPU, sends through the group's communicator.
            "symmetric" writes into the peers' memory, so it needs one NVLink domain; it never
            synchronises, and can be captured in a CUDA graph.
        chunks: The parts of a call whose travel and computation overlap; 0 lets Rafter pick.
        reserved_sms: The SMs that the GEMMs leave to communication.
        timeout: The longest wait for a peer, in seconds.
        buffers: For "symmetric", each rank's buffer as this rank sees it, of `buffer_size` bytes.
            By default they come from PyTorch's symmetric memory.
        device: By default the current GPU if the group has NCCL, and otherwise the CPU.

    Attributes:
        local_experts: The experts that this rank holds.
    """

    def __init__(
        self,
        group: Any = None,
        *,
        experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        transport: Literal["nccl", "symmetric"] | None = None,
        chunks: int = 0,
        reserved_sms: int = 0,
        timeout: float = 60.0,
        buffers: Sequence[Tensor] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        if rank < 0:
            raise ValueError("this process is not in the group; only its members take part")
        group = dist.group.WORLD if group is None else group
        self.device = _device_for(group, device)
        if transport is None:
            transport = "nccl" if self.device.type == "cuda" and buffers is None else "symmetric"
        shape = {"experts": experts, "top_k": top_k, "hidden": hidden, "max_tokens": max_tokens}
        shape |= {"chunks": chunks, "reserved_sms": reserved_sms}
        _check_agreement(_transports.gather(group, self.device, {**shape, "transport": transport}))

        if not 0 < timeout <= _LONGEST_TIMEOUT:
            raise ValueError(f"timeout is {timeout}; it must be above 0 and at most 24 days")
        config = (rank, ranks, *shape.values(), math.ceil(timeout * 1000))
        first, end, size = _native.parallel_layout(config)
        self.local_experts = range(first, end)
        self._experts = experts
        if transport == "nccl" and buffers is None:
            found = _transports.communicator(group, self.device)
        elif transport != "symmetric":
            choices = "'nccl' or 'symmetric'" if buffers is None else "'symmetric' with buffers"
            raise ValueError(f"transport is {transport!r}; it must be {choices}")
        elif buffers is None:
            found = _transports.symmetric_buffers(group, self.device, size)
        else:
            found = _transports.given_buffers(buffers, self.device)
        gpu = self.device.index if self.device.type == "cuda" else -1
        self._handle: object = _native.parallel_create(config, gpu, *found)
        _transports.gather(group, self.device, None)  # No rank writes before all have cleared.

    @staticmethod
    def buffer_size(
        ranks: int, *, experts: int, top_k: int, hidden: int, max_tokens: int, chunks: int = 0
    ) -> int:
        """Bytes that are enough for each of `buffers`, with any number of reserved SMs."""
        shape = (0, ranks, experts, top_k, hidden, max_tokens, chunks)
        return max(_native.parallel_layout((*shape, reserved, 0))[2] for reserved in (0, 1))

    def shard(self, whole: Weight) -> Any:
        """A view of this rank's experts in weights or biases [E, ...], which may be quantised."""
        if len(whole.shape) < 2 or whole.shape[0] != self._experts:
            raise ValueError(
                f"the tensor has shape {list(whole.shape)}; it must be [{self._experts}, ...]"
            )
        own = slice(self.local_experts.start, self.local_experts.stop)
        return _quantized_shard(whole, own) if isinstance(whole, QuantizedTensor) else whole[own]

    @_inference_only
    def experts(
        self, x: Tensor, gate_up: Weight, down: Weight, ids: Tensor, weights: Tensor, **options: Any
    ) -> Tensor:
        """rafter.experts, with its keywords, on this rank's shard. `ids` count all experts."""
        layer = self._layer(x, gate_up, down, **options)
        _moe.check_tokens("ids", ids, x)
        _moe.check_tokens("weights", weights, x)
        _native.experts(layer, ids, weights)
        return cast(Tensor, layer[1])

    @_inference_only
    def moe(
        self,
        x: Tensor,
        router: Tensor,
        gate_up: Weight,
        down: Weight,
        top_k: int,
        *,
        router_bias: Tensor | None = None,
        router_input: Tensor | None = None,
        return_routing: bool = False,
        score: Score = "softmax",
        renormalize: bool = True,
        selection_bias: Tensor | None = None,
        groups: int = 0,
        top_groups: int = 0,
        routed_scale: float = 1.0,
        expert_scales: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """rafter.moe, with its keywords, on this rank's shard. The router is the whole layer's."""
        layer = self._layer(x, gate_up, down, **options)
        if router_input is not None:
            _moe.check_tokens("router_input", router_input, x)
        choice = (selection_bias, expert_scales, groups, top_groups, routed_scale)
        routing = _moe.native_routing(top_k, score, renormalize, *choice)
        ids, weights = _moe.allocate_routing(x, top_k) if return_routing else (None, None)
        _native.moe(layer, router, router_bias, router_input, routing, ids, weights)
        return (layer[1], ids, weights) if return_routing else layer[1]

    def check(self) -> None:
        """Raises RuntimeError if a call has failed. It does not wait for those that are queued."""
        _native.parallel_check(self._open_handle())

    def close(self) -> None:
        """Waits for this rank's calls, and frees the buffers. Do it before the group ends."""
        self._handle = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_handle(self) -> object:
        if self._handle is None:
            raise ValueError("this ExpertParallel is closed; make another")
        return self._handle

    def _layer(
        self,
        x: Tensor,
        gate_up: Weight,
        down: Weight,
        *,
        activation: Activation = "swiglu",
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        interleaved: bool = False,
        weight_on_input: bool = False,
        shared_gate_up: Weight | None = None,
        shared_down: Weight | None = None,
        shared_gate_up_bias: Tensor | None = None,
        shared_down_bias: Tensor | None = None,
        shared_gate: Tensor | None = None,
        out: Tensor | None = None,
        backend: str | None = None,
    ) -> ParallelLayer:
        x = _arrays.adopt("x", x)
        form = (activation, interleaved)
        return (
            x,
            _arrays.output(x, x.shape, None, None, out),
            _moe.native_weights("", gate_up, down, gate_up_bias, down_bias, *form),
            _moe.native_shared(
                shared_gate_up, shared_down, shared_gate_up_bias, shared_down_bias, *form
            ),
            shared_gate,
            _native.MOE_WEIGHT_ON_INPUT if weight_on_input else 0,
            backend,
            self._open_handle(),
        )
