"""What each rank of test_parallel.py runs under torchrun: `parallel_ranks.py DEVICE FOLDER`.

Every rank makes the same whole layer, and checks its own tokens. It saves each scenario's outcome
in FOLDER: None, or a traceback.
"""

import json
import os
import re
import sys
import time
import traceback
from pathlib import Path

import plain_moe
import pytest
import torch
import torch.distributed as dist

import rafter
from rafter.parallel import ExpertParallel, _transports

EXPERTS, TOP_K = 10, 3  # Four ranks hold two or three each.
PATIENT, IMPATIENT, SLACK = 30.0, 2.0, 8.0  # Seconds. Ranks that share a GPU take turns on it.
SHARDED = ("gate_up", "down", "gate_up_bias", "down_bias")
PEER_IS_GONE = r"waited \d+ ms|gave the call up|NCCL failed"
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


class Rank:
    def __init__(self, device, transport):
        self.device, self.transport = device, transport
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.on_gpu = device == "cuda"
        self.hidden, self.max_tokens = (512, 900) if self.on_gpu else (32, 12)
        self.plain = self.open()
        self.chunked = self.open(chunks=4, reserved_sms=16)

    def open(self, group=None, **options):
        shape = {"experts": EXPERTS, "top_k": TOP_K, "hidden": self.hidden}
        defaults = {"max_tokens": self.max_tokens, "transport": self.transport, "timeout": PATIENT}
        return ExpertParallel(group, **shape | defaults | options)

    def normal(self, *shape):
        return (torch.randn(shape, device=self.device) / shape[-1] ** 0.5).bfloat16()

    def layer(self, intermediate=None, extras=False):
        torch.manual_seed(0)
        width = intermediate or self.hidden // 2
        shapes = {"gate_up": (2 * width, self.hidden), "down": (self.hidden, width)}
        layer = {name: self.normal(EXPERTS, *shape) for name, shape in shapes.items()}
        if extras:
            layer |= {f"shared_{name}": self.normal(*shape) for name, shape in shapes.items()}
            layer["shared_gate"] = self.normal(self.hidden)
            layer["down_bias"] = self.normal(EXPERTS, self.hidden)
        return layer

    def tokens(self, count=None, seed=0):
        torch.manual_seed(1 + self.rank + 100 * seed)
        count = self.max_tokens if count is None else count
        x = torch.randn(count, self.hidden, device=self.device).bfloat16()
        return x, *plain_moe.route(torch.randn(count, EXPERTS, device=self.device), TOP_K)

    def shards(self, parallel, layer):
        return {name: parallel.shard(t) if name in SHARDED else t for name, t in layer.items()}

    def run(self, parallel, layer, x, ids, weights):
        out = parallel.experts(x, ids=ids, weights=weights.float(), **self.shards(parallel, layer))
        self.finish(parallel)
        return out

    def finish(self, parallel):
        if self.on_gpu:
            torch.cuda.synchronize()
        parallel.check()

    def check(self, layer, x, ids, weights):
        for parallel in (self.plain, self.chunked):
            assert_right(self.run(parallel, layer, x, ids, weights), layer, x, ids, weights)


def assert_right(out, layer, x, ids, weights):
    """As near to the exact result as the one-rank layer must be, and within rounding of that."""
    assert out.shape == x.shape
    if len(x) == 0:
        return
    dense = {
        name: t.dequantize(torch.float32) if isinstance(t, rafter.QuantizedTensor) else t
        for name, t in layer.items()
    }
    plain_moe.assert_experts(out, x, ids, weights, **dense)
    whole = rafter.experts(x, ids=ids, weights=weights.float(), **layer).float()
    assert ((out - whole).abs() <= 2**-6 * whole.abs().amax(-1, keepdim=True)).all()


@scenario
def routes_and_repeats_its_bits(r):
    layer, router = r.layer(extras=True), r.normal(EXPERTS, r.hidden)
    x = r.tokens()[0]
    shards = r.shards(r.chunked, layer)
    out, ids, weights = r.chunked.moe(x, router, top_k=TOP_K, return_routing=True, **shards)
    again = r.chunked.moe(x.unflatten(0, (2, -1)), router, top_k=TOP_K, **shards)
    r.finish(r.chunked)
    assert torch.equal(ids, rafter.moe(x, router, top_k=TOP_K, return_routing=True, **layer)[1])
    assert torch.equal(out, again.flatten(0, 1))
    assert_right(out, layer, x, ids, weights)


@scenario
def takes_uneven_counts_and_a_rank_with_none(r):
    r.check(r.layer(), *r.tokens([r.max_tokens - 1, 0, 1, r.max_tokens // 3][r.rank]))


@scenario
def takes_no_tokens_at_all(r):
    r.check(r.layer(), *r.tokens(0))


@scenario
def sends_all_tokens_to_one_rank(r):
    x, ids, weights = r.tokens()
    r.check(r.layer(), x, EXPERTS - 1 - ids % 2, weights)


@scenario
def shards_nvfp4_weights(r):
    layer = {name: rafter.quantize(weight, "nvfp4") for name, weight in r.layer().items()}
    r.check(layer, *r.tokens())


@scenario
def shards_scales_of_every_kind(r):
    whole, own = r.layer()["down"], list(r.plain.local_experts)
    fp4 = rafter.quantize(whole, "nvfp4")
    factors = torch.arange(1.0, 1 + EXPERTS, device=r.device)[:, None]
    for weight in (
        rafter.quantize(whole, "fp8"),
        fp4.with_scale_layout("tiled"),
        rafter.QuantizedTensor(fp4.codes, fp4.scales, factors),
    ):
        assert torch.equal(r.plain.shard(weight).dequantize(), weight.dequantize()[own])


@scenario
def takes_the_callers_buffers_and_compiled_code(r):
    shape = {"experts": EXPERTS, "top_k": TOP_K, "hidden": r.hidden, "max_tokens": r.max_tokens}
    size = ExpertParallel.buffer_size(r.ranks, **shape)
    buffers = _transports.symmetric_buffers(dist.group.WORLD, r.plain.device, size).owner
    if r.on_gpu:
        memory = buffers[1]
        buffers = [memory.get_buffer(rank, [size], torch.uint8) for rank in range(r.ranks)]
    layer, (x, ids, weights) = r.layer(), r.tokens()
    with r.open(transport="symmetric", buffers=buffers) as parallel:
        inputs = {"ids": ids, "weights": weights.float(), **r.shards(parallel, layer)}
        out = torch.compile(lambda x: parallel.experts(-x, **inputs), backend="eager")(-x)
    assert_right(out, layer, x, ids, weights)
    with pytest.raises(ValueError, match="closed"):
        parallel.check()


@scenario
def refuses_gradients_and_whole_weights(r):
    layer, (x, ids, weights) = r.layer(), r.tokens()
    if r.rank == 0:  # The others do not notice.
        with pytest.raises(NotImplementedError, match="no backward pass"):
            r.run(r.plain, layer, x.clone().requires_grad_(), ids, weights)
        with pytest.raises(ValueError, match=f"holds {EXPERTS} experts; rank 0"):
            r.plain.experts(x, ids=ids, weights=weights.float(), **layer)
    with torch.no_grad():
        out = r.run(r.plain, layer, x.clone().requires_grad_(), ids, weights)
    assert_right(out, layer, x, ids, weights)


@scenario
def is_captured_only_when_symmetric(r):
    if not r.on_gpu:
        return
    layer, (x, ids, weights) = r.layer(extras=True), r.tokens()
    shards, weights, graph = r.shards(r.chunked, layer), weights.float(), torch.cuda.CUDAGraph()
    if r.transport == "nccl":
        with pytest.raises(NotImplementedError, match="being captured"), torch.cuda.graph(graph):
            r.chunked.experts(x + 0, ids=ids, weights=weights, **shards)
        return
    with torch.cuda.graph(graph):
        out = r.chunked.experts(x, ids=ids, weights=weights, **shards)
    for seed in (1, 2):
        for captured, new in zip((x, ids, weights), r.tokens(seed=seed), strict=True):
            captured.copy_(new)
        graph.replay()
        r.finish(r.chunked)
        assert_right(out, layer, x, ids, weights)


@scenario
def names_a_disagreement(r):
    with pytest.raises(RuntimeError, match="max_tokens is 8 on rank 0, but 9 on rank 1"):
        r.open(max_tokens=8 + r.rank)
    with r.open() as parallel, pytest.raises(RuntimeError, match="intermediate size is"):
        r.run(parallel, r.layer(16 if r.rank == 1 else 32), *r.tokens())


def assert_times_out(r, parallel):
    layer, tokens = r.layer(), r.tokens()
    start = time.monotonic()
    with pytest.raises(RuntimeError, match=PEER_IS_GONE) as error:
        r.run(parallel, layer, *tokens)
    parallel.close()
    if r.on_gpu:
        torch.cuda.synchronize()
    elapsed = time.monotonic() - start
    print(f"{r.transport}, rank {r.rank}, after {elapsed:.2f} s: {error.value}")
    assert elapsed < IMPATIENT + SLACK


@scenario
def gives_up_on_a_rank_that_never_calls(r):
    """A new communicator, so that NCCL waits while it connects, and not in a kernel."""
    parallel = r.open(dist.new_group(), timeout=IMPATIENT)
    if r.rank != 1:
        assert_times_out(r, parallel)
    dist.barrier()


def die_within_a_call(r, parallel):
    """Rank 1 may have sent everything by then, so the others get an error and NaN, or the truth."""
    layer, (x, ids, weights) = r.layer(), r.tokens()
    r.run(parallel, layer, x, ids, weights)
    out = None
    try:
        out = parallel.experts(x, ids=ids, weights=weights.float(), **r.shards(parallel, layer))
        if r.rank == 1:
            os._exit(0)  # Any other status would make torchrun end the others.
        r.finish(parallel)
    except RuntimeError as error:
        print(f"{r.transport}, rank {r.rank}, within a call: {error}")
        assert re.search(PEER_IS_GONE, str(error))
        assert out is None or out.isnan().all()
        parallel.close()
    else:
        assert_right(out, layer, x, ids, weights)


def outcome_of(function, *arguments):
    try:
        function(*arguments)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return None


def transports_on(device):
    return ("symmetric", "nccl") if device == "cuda" else ("symmetric",)


def main(device, folder):
    rank = int(os.environ["RANK"])
    if device == "cuda":
        if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
            os.environ["NCCL_HOSTID"] = f"rank-{rank}"  # NCCL refuses two ranks on a host's GPU.
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    outcomes = {}

    def record(r, name, function, *arguments):
        outcomes[f"{r.transport} {name}"] = outcome_of(function, r, *arguments)
        (folder / f"{rank}.json").write_text(json.dumps(outcomes))

    ranks = [Rank(device, transport) for transport in transports_on(device)]
    for r in ranks:
        for function in SCENARIOS:
            record(r, function.__name__, function)

    doomed = [r.open(chunks=2, timeout=IMPATIENT) for r in ranks]
    last = ranks[-1]
    parallel = last.open(dist.new_group(), chunks=4, timeout=2 * IMPATIENT)
    record(last, "sees_a_death_within_a_call", die_within_a_call, parallel)
    for r, parallel in zip(ranks, doomed, strict=True):
        record(r, "outlives_a_dead_peer", assert_times_out, parallel)
    sys.stdout.flush()
    os._exit(0)  # The groups cannot be ended in order without rank 1.


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
