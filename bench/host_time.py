"""The host's time for one eager call of each operator, against 6 us plus 3 us for each launch.

The shapes are those of one decoding step of Qwen3-30B-A3B. The clock stops before the GPU is waited
for, and a sample is too short to fill the queue of launches, so the kernels' own time is not in it.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import torch
from cuda.bindings import runtime
from harness import Session, device, figure, markdown_table

import rafter

ALLOWED_US, ALLOWED_US_PER_LAUNCH = 6, 3
CALLS_PER_SAMPLE = 50


def calls() -> dict[str, Callable[[], object]]:
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, dtype=torch.bfloat16, device="cuda")

    x, w, router, logits = normal(1, 2048), normal(512, 2048), normal(128, 2048), normal(1, 128)
    gate_up, down = normal(128, 1536, 2048), normal(128, 2048, 768)
    q, prompt, kv = normal(1, 1, 32, 128), normal(1, 256, 32, 128), normal(1, 1024, 4, 128)
    w4, gate_up4, down4 = map(rafter.quantize, (w, gate_up, down))
    w8 = rafter.quantize(w, "fp8")
    ids, weights = rafter.route(logits, 8)
    return {
        "linear, BF16": lambda: rafter.linear(x, w),
        "linear, NVFP4": lambda: rafter.linear(x, w4),
        "linear, FP8": lambda: rafter.linear(x, w8),
        "attention, decode": lambda: rafter.attention(q, kv, kv, causal=True),
        "attention, prefill": lambda: rafter.attention(prompt, kv, kv, causal=True),
        "route": lambda: rafter.route(logits, 8),
        "experts, BF16": lambda: rafter.experts(x, gate_up, down, ids, weights),
        "experts, NVFP4": lambda: rafter.experts(x, gate_up4, down4, ids, weights),
        "moe, BF16": lambda: rafter.moe(x, router, gate_up, down, 8),
        "quantize, NVFP4": lambda: rafter.quantize(x),
        "quantize, FP8": lambda: rafter.quantize(x, "fp8"),
        "dequantize": lambda: w4.dequantize(),
        "PyTorch's linear": lambda: torch.nn.functional.linear(x, w),
    }


def count_launches(call: Callable[[], object]) -> int:
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        call()
    _status, _nodes, count = runtime.cudaGraphGetNodes(graph.raw_cuda_graph())
    return int(count)


def host_microseconds(call: Callable[[], object], rounds: int) -> float:
    samples = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS_PER_SAMPLE):
            call()
        samples.append(1e6 * (time.perf_counter() - start) / CALLS_PER_SAMPLE)
    return statistics.median(samples)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=41, help="samples of each call")
    rounds = parser.parse_args(arguments).rounds
    if rounds < 1:
        Session.refuse(f"--rounds is {rounds}; it must be at least 1")
    if device() == "cpu":
        Session.refuse("there is no GPU")
    rows = []
    for name, call in calls().items():
        measured, launches = host_microseconds(call, rounds), count_launches(call)
        allowed = ALLOWED_US + ALLOWED_US_PER_LAUNCH * launches
        verdict = "" if "PyTorch" in name else "holds" if measured <= allowed else "MISSED"
        rows.append([name, str(launches), str(allowed), figure(measured, 1), verdict])
    print(markdown_table(["Call", "Launches", "Allowed, us", "Measured, us", "Verdict"], rows))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
