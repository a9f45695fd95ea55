"""Times expert parallelism beside the one-rank layer, and traces its overlap for Perfetto.

    torchrun --standalone --nproc-per-node 8 bench/parallel.py --trace trace.json

Every rank holds --experts-per-rank experts of Qwen3-235B-A22B's size. The one-rank layer, on those
experts and the rank's own tokens, has the same work in its GEMMs and nothing to send. Times are
rank 0's medians between events around eager calls.
"""

import argparse
import functools
import json
import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import rafter
from rafter.parallel import ExpertParallel

HIDDEN, INTERMEDIATE, TOP_K = 4096, 1536, 8
TRACE_VERSION = 1
TRANSFERS = ("dispatch_records", "return_results", "ncclDevKernel")

Call = Callable[[], object]
Event = dict[str, Any]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tokens", type=int, default=8192, help="on each rank")
    parser.add_argument("--max-tokens", type=int, help="by default, the same")
    parser.add_argument("--format", choices=("bf16", "fp8", "nvfp4"), default="bf16")
    parser.add_argument("--experts-per-rank", type=int, default=16)
    parser.add_argument("--chunks", type=int, default=4)
    parser.add_argument("--reserved-sms", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--trace", type=Path, help="gets rank 0's kernels of the chunked calls")
    return parser.parse_args()


def join_world(reserved_sms: int) -> None:
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
        os.environ["TORCH_SYMM_MEM_DISABLE_MULTICAST"] = "1"
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    options = dist.ProcessGroupNCCL.Options()
    if reserved_sms:
        options.config.max_ctas = reserved_sms
        options.config.cga_cluster_size = 1
    dist.init_process_group("nccl", pg_options=options)


def median_us(call: Call, repeats: int) -> float:
    call()
    events = [torch.Event(enable_timing=True) for _ in range(repeats + 1)]
    events[0].record()
    for event in events[1:]:
        call()
        event.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(map(torch.Event.elapsed_time, events, events[1:]))


def short_name(signature: str) -> str:
    name = signature.replace("(anonymous namespace)::", "").split("<")[0].split("(")[0]
    return name.split("::")[-1].removeprefix("void ")


def kernels_of(call: Call) -> list[Event]:
    """The second of two calls, which the host has queued ahead as it would in a model."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        call()
        torch.cuda.synchronize()
    ran = [
        event
        for event in profile.events()
        if event.device_type.name == "CUDA" and not event.name.startswith("Mem")
    ]
    ran = sorted(ran, key=lambda event: event.time_range.start)[len(ran) // 2 :]
    return [
        {
            "ph": "X",
            "name": short_name(event.name),
            "tid": event.device_resource_id,
            "ts": round(event.time_range.start - ran[0].time_range.start, 1),
            "dur": round(event.time_range.elapsed_us(), 1),
        }
        for event in ran
    ]


def hidden_share(kernels: list[Event]) -> float:
    """The share of the transfers' time during which a kernel of the caller's stream ran too."""
    transfers = [k for k in kernels if k["name"].startswith(TRANSFERS)]
    work = [k for k in kernels if k["tid"] == kernels[0]["tid"] and k["name"] != "admit_kernel"]
    shared = sum(
        max(0, min(a["ts"] + a["dur"], b["ts"] + b["dur"]) - max(a["ts"], b["ts"]))
        for a in transfers
        for b in work
    )
    return float(shared / sum(k["dur"] for k in transfers))


def trim_early_starts(kernels: list[Event]) -> None:
    """A kernel may start while it waits for the one before. Perfetto drops spans that cross."""
    busy_until: dict[int, float] = {}
    for kernel in kernels:
        end = kernel["ts"] + kernel["dur"]
        kernel["ts"] = max(kernel["ts"], busy_until.get(kernel["tid"], 0))
        kernel["dur"] = round(max(0, end - kernel["ts"]), 1)
        busy_until[kernel["tid"]] = round(kernel["ts"] + kernel["dur"], 1)


def save_trace(path: Path, traces: dict[str, list[Event]], about: dict[str, object]) -> None:
    events: list[Event] = []
    for pid, (transport, kernels) in enumerate(traces.items(), 1):
        label = {"ph": "M", "pid": pid}
        events.append(label | {"name": "process_name", "args": {"name": transport}})
        for tid in sorted({kernel["tid"] for kernel in kernels}):
            name = "caller's stream" if tid == kernels[0]["tid"] else "transfers"
            events.append(label | {"name": "thread_name", "tid": tid, "args": {"name": name}})
        events += [kernel | {"pid": pid} for kernel in kernels]
    lines = ",\n".join(map(json.dumps, events))
    path.write_text(f'{{"otherData": {json.dumps(about)},\n"traceEvents": [\n{lines}\n]}}\n')


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16) / shape[-1] ** 0.5


def main() -> None:
    options = parse_options()
    join_world(options.reserved_sms)
    rank, ranks, own = dist.get_rank(), dist.get_world_size(), options.experts_per_rank
    torch.manual_seed(0)
    router = normal(ranks * own, HIDDEN)
    torch.manual_seed(1 + rank)
    weights: list[Any] = [normal(own, 2 * INTERMEDIATE, HIDDEN), normal(own, HIDDEN, INTERMEDIATE)]
    if options.format != "bf16":
        weights = [rafter.quantize(weight, options.format) for weight in weights]
    x = normal(options.tokens, HIDDEN) * HIDDEN**0.5

    alone = functools.partial(rafter.moe, x, router[:own], *weights, TOP_K)
    lines = [f"one-rank layer: {median_us(alone, options.repeats):.0f} us"]
    traces = {}
    for transport in ("nccl", "symmetric"):
        for chunks, reserved_sms in ((1, 0), (options.chunks, options.reserved_sms)):
            with ExpertParallel(
                experts=ranks * own,
                top_k=TOP_K,
                hidden=HIDDEN,
                max_tokens=options.max_tokens or options.tokens,
                transport=transport,
                chunks=chunks,
                reserved_sms=reserved_sms,
            ) as parallel:
                call = functools.partial(parallel.moe, x, router, *weights, TOP_K)
                line = f"{transport}, chunks={chunks}, reserved_sms={reserved_sms}: "
                line += f"{median_us(call, options.repeats):.0f} us"
                if options.trace and chunks > 1:
                    traces[transport] = kernels = kernels_of(call)
                    trim_early_starts(kernels)
                    line += f"; {hidden_share(kernels):.0%} of the transfers beside computation"
                parallel.check()
            lines.append(line)
    if rank == 0:
        print(*lines, sep="\n")
        about = vars(options) | {"format_version": TRACE_VERSION, "rafter": rafter.__version__}
        about |= {"gpu": torch.cuda.get_device_name(), "gpus": torch.cuda.device_count()}
        if about.pop("trace"):
            save_trace(options.trace, traces, about | {"ranks": ranks})
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
