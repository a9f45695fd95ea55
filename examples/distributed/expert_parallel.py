"""Shards a mixture-of-experts layer over the ranks, and compares it with the whole layer.

    torchrun --standalone --nproc-per-node 4 examples/distributed/expert_parallel.py

Each rank takes a GPU. Without any, they run the reference on the CPU.
"""

import os

import torch
import torch.distributed as dist

import rafter
from rafter.parallel import ExpertParallel

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE, RESERVED_SMS = 16, 4, 128, 64, 16

if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    options = dist.ProcessGroupNCCL.Options()  # Fits NCCL's kernels to the SMs that are left free.
    options.config.max_ctas = RESERVED_SMS
    options.config.cga_cluster_size = 1
    dist.init_process_group("nccl", pg_options=options)
else:
    device = torch.device("cpu")
    dist.init_process_group("gloo")
rank = dist.get_rank()


def normal(*shape: int) -> torch.Tensor:
    return (torch.randn(shape) / shape[-1] ** 0.5).to(device, torch.bfloat16)


torch.manual_seed(0)  # The same layer on every rank. A real one would load only its own experts.
router = normal(EXPERTS, HIDDEN)
gate_up = rafter.quantize(normal(EXPERTS, 2 * INTERMEDIATE, HIDDEN), "nvfp4")
down = rafter.quantize(normal(EXPERTS, HIDDEN, INTERMEDIATE), "nvfp4")
torch.manual_seed(1 + rank)
x = torch.randn(64 // (1 + rank), HIDDEN).to(device, torch.bfloat16)

with ExpertParallel(
    experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN, max_tokens=64, chunks=2, reserved_sms=RESERVED_SMS
) as parallel:
    y = parallel.moe(x, router, parallel.shard(gate_up), parallel.shard(down), TOP_K).cpu()
    parallel.check()  # The copy has waited for the call, so this is its verdict.

whole = rafter.moe(x, router, gate_up, down, TOP_K).cpu()
torch.testing.assert_close(y, whole, rtol=0, atol=2**-6 * whole.abs().max().item())
print(
    f"rank {rank}: {len(x)} tokens, experts {list(parallel.local_experts)}, "
    f"largest difference from the whole layer {(y - whole).abs().max():.1e}"
)
dist.destroy_process_group()
