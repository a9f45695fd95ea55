"""Times attention's backward pass beside cuDNN and FlashAttention-2, and judges the bar.

FlashAttention-2 is the build inside PyTorch. Each forward pass runs once, outside the timing.
"""

import sys
from collections.abc import Callable, Sequence

import torch
from attention_kernels import Case, Operands, hidden_keys, plain_attention, sdpa
from harness import (
    Bar,
    Contender,
    Session,
    copies_for,
    device,
    figure,
    geometric_mean,
    markdown_table,
    parser,
)
from torch.nn.attention import SDPBackend

import rafter

CASES = [
    Case(*sizes, causal=causal)
    for sizes in (
        (4, 16, 16, 4096, 128),
        (2, 32, 8, 8192, 128),
        (4, 32, 32, 4096, 64),
        (4, 8, 8, 4096, 256),
    )
    for causal in (False, True)
]
FLOPS_PER_FORWARD_FLOP = 2.5
PEERS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def _last_group(case: Case, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """What belongs to the last KV head of the last sequence."""
    return [x[-1:, :, -(x.shape[2] // case.kv_heads) :] for x in tensors]


def _checker(case: Case, tensors: Operands) -> Callable[[Operands], float]:
    """For q, k, v and d_out: gradients' largest error in one group, over twice plain PyTorch's."""
    hidden = hidden_keys(case, torch.arange(case.length, device=device()))

    def gradients(dtype: torch.dtype) -> Operands:
        *qkv, d_out = (x.detach().to(dtype).requires_grad_() for x in _last_group(case, tensors))
        return torch.autograd.grad(plain_attention(tuple(qkv), hidden), qkv, d_out)

    exact = gradients(torch.float64)

    def errors(results: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.stack([(x - y).abs().max() for x, y in zip(results, exact, strict=True)])

    bounds = 2 * errors(gradients(case.dtype))

    def error_share(results: Operands) -> float:
        if not all(x.isfinite().all() for x in results):
            return torch.inf
        return float((errors(_last_group(case, results)) / bounds).max())

    return error_share


def contenders(case: Case) -> list[Contender]:
    """Rafter in both modes, and each peer in both memory layouts."""
    shapes = [
        (case.batch, case.length, heads, case.dim)
        for heads in (case.heads, case.kv_heads, case.kv_heads, case.heads)
    ]
    copies = copies_for(4 * sum(torch.Size(shape).numel() for shape in shapes))
    bshd = [
        tuple(torch.randn(shape, dtype=case.dtype, device=device()) for shape in shapes)
        for _ in range(copies)
    ]
    bhsd = [tuple(x.transpose(1, 2).contiguous().transpose(1, 2) for x in xs) for xs in bshd]
    error_share = _checker(case, bshd[-1])

    def entry(
        name: str, tensors: list[Operands], forward: Callable[[Operands], torch.Tensor]
    ) -> Contender:
        leaves = [tuple(x.detach().requires_grad_() for x in xs[:3]) for xs in tensors]
        outs: list[torch.Tensor] = []
        gradients: list[torch.Tensor] = []

        def run(i: int) -> torch.Tensor:
            if not outs:  # In here, a peer's refusal counts as its failure alone.
                outs.extend(map(forward, leaves))
            gradients[:] = torch.autograd.grad(outs[i], leaves[i], tensors[i][3], retain_graph=True)
            return gradients[0]

        return Contender(name, run, copies, lambda _dq, _i: error_share(tuple(gradients)))

    def ours(deterministic: bool) -> Callable[[Operands], torch.Tensor]:
        return lambda qkv: rafter.attention(*qkv, causal=case.causal, deterministic=deterministic)

    def peer(backend: SDPBackend) -> Callable[[Operands], torch.Tensor]:
        return lambda qkv: sdpa(case, [qkv], backend)(0)

    return [
        entry("rafter", bshd, ours(False)),
        entry("rafter-deterministic", bshd, ours(True)),
        *(
            entry(f"{name}/{layout}", tensors, peer(backend))
            for name, backend in PEERS.items()
            for layout, tensors in (("bshd", bshd), ("bhsd", bhsd))
        ),
    ]


def table(session: Session) -> str:
    kernels = ["rafter", "rafter-deterministic", *PEERS]
    rows = []
    for case in CASES:
        times = [session.microseconds(str(case), kernel) for kernel in kernels]
        rates = [figure(FLOPS_PER_FORWARD_FLOP * case.flops / us / 1e6, 0) for us in times]
        rows.append([str(case), figure(times[0], 0), *rates, figure(times[2] / times[0])])
    header = ["us", "TFLOP/s", "Deterministic", "cuDNN", "FlashAttention-2", "Over cuDNN"]
    return markdown_table(["Batch, heads, length, dim", *header], rows)


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser(__doc__)
    options.set_defaults(rounds=9)
    chosen = options.parse_args(arguments)
    session = Session(chosen)
    for case in CASES:
        run = case._replace(batch=1, length=24, dim=case.dim // 4) if chosen.smoke else case
        session.measure(str(case), run.batch * run.length, contenders(run))
        torch.cuda.empty_cache()

    print(table(session))
    mean = geometric_mean(session.speedups(CASES, "rafter", "cudnn"))
    described = {str(case): case._asdict() | {"dtype": str(case.dtype)} for case in CASES}
    bar = Bar("Backward, geometric mean, over cuDNN", 1.0, mean)
    return session.finish([bar], {"cases": described})


if __name__ == "__main__":
    sys.exit(main())
