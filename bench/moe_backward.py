"""Times the MoE layer in training beside PyTorch's grouped path, and judges the bars.

Every time includes the router, and every gradient: of the tokens, the router and both weights.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import moe_peers
import torch
from harness import (
    Bar,
    Contender,
    Session,
    device,
    figure,
    geometric_mean,
    least,
    markdown_table,
    parser,
)
from moe_kernels import Layer
from torch import Tensor

import rafter

LayerFunction = Callable[..., Tensor]


class Case(NamedTuple):
    layer: Layer
    tokens: int

    def __str__(self) -> str:
        return f"{self.layer.name}, {self.tokens}"

    @property
    def forward_flops(self) -> float:
        """Of the experts alone. The backward pass has twice as many."""
        return 2.0 * self.tokens * self.layer.top_k * self.layer.expert_size


MODELS = [Layer("mixtral", 8, 2, 4096, 14336), Layer("qwen3", 128, 8, 2048, 768)]
CASES = [Case(layer, tokens) for layer in MODELS for tokens in (4096, 16384)]
SONIC = Case(Layer("sonic", 128, 8, 4096, 512), 32768)


class Step:
    """One case's operands. Any one set of them is far larger than the L2 cache."""

    def __init__(self, case: Case) -> None:
        layer, self.top_k = case.layer, case.layer.top_k
        shapes = [
            (case.tokens, layer.hidden),
            (layer.experts, layer.hidden),
            (layer.experts, 2 * layer.width, layer.hidden),
            (layer.experts, layer.hidden, layer.width),
        ]
        x, *weights = (torch.randn(s, dtype=layer.dtype, device=device()) for s in shapes)
        weights = [weight.mul_(weight.shape[-1] ** -0.5) for weight in weights]
        self.leaves = [tensor.requires_grad_() for tensor in (x, *weights)]
        self.d_out = torch.randn_like(x)

    def _plain(self, ids: Tensor, tokens: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """The tokens' output and gradient, and the last expert's gradients from those tokens."""
        x, router, gate_up, down = (leaf.detach() for leaf in self.leaves)
        x, *last = (t.to(dtype).requires_grad_() for t in (x[tokens], gate_up[-1], down[-1]))
        weights = (x @ router.to(dtype).T).gather(1, ids[tokens]).float().softmax(-1).to(dtype)
        out = torch.zeros_like(x)
        for expert in range(len(down)):
            rows, slots = torch.where(ids[tokens] == expert)
            first, second = last if expert == len(down) - 1 else (gate_up[expert], down[expert])
            y = moe_peers.swiglu(x[rows] @ first.to(dtype).T) @ second.to(dtype).T
            out = out.index_add(0, rows, y * weights[rows, slots, None])
        return [out.detach(), *torch.autograd.grad(out, (x, *last), self.d_out[tokens])]

    def checker(self, ids: Tensor) -> Callable[[Sequence[Tensor | None]], float]:
        """Takes the output and the gradients. It judges all that concerns the last expert's tokens,
        in float32, and gives the largest error over twice plain PyTorch's."""
        tokens = (ids == len(self.leaves[1]) - 1).any(1).nonzero().flatten()
        exact, plain = (self._plain(ids, tokens, t) for t in (torch.float32, self.d_out.dtype))
        bounds = [2 * (x - y).abs().max() for x, y in zip(plain, exact, strict=True)]

        def error_share(results: Sequence[Tensor | None]) -> float:
            out, d_x, _, d_gate_up, d_down = results
            parts = zip((out, d_x, d_gate_up, d_down), (tokens, tokens, -1, -1), strict=True)
            shares = [
                (result[part] - want).abs().max() / bound
                for (result, part), want, bound in zip(parts, exact, bounds, strict=True)
                if result is not None
            ]
            return float(torch.stack(shares).max())

        return error_share

    def contenders(self, name: str, layer: LayerFunction, ids: Tensor) -> Iterator[Contender]:
        """The whole step, its forward pass alone, and its backward pass alone."""
        error_share = self.checker(ids)
        kept: list[Tensor] = []

        def forward() -> Tensor:
            return layer(*self.leaves, self.top_k)

        def whole() -> list[Tensor | None]:
            out = forward()
            return [out.detach(), *torch.autograd.grad(out, self.leaves, self.d_out)]

        def backward() -> list[Tensor | None]:
            kept[:] = kept or [forward()]
            return [None, *torch.autograd.grad(kept[0], self.leaves, self.d_out, retain_graph=True)]

        def entry(suffix: str, compute: Callable[[], list[Tensor | None]]) -> Contender:
            results: list[Tensor | None] = []

            def run(_copy: int) -> Tensor:
                results.clear()
                results.extend(compute())
                return next(result for result in results if result is not None)

            return Contender(name + suffix, run, 1, lambda _out, _copy: error_share(results))

        yield entry("", whole)
        yield entry("-forward", lambda: [forward().detach(), None, None, None, None])
        yield entry("-backward", backward)


def contenders(case: Case, by_pass: bool) -> list[Contender]:
    step = Step(case)
    with torch.no_grad():  # Rounded logits make the peer's choice differ for a few tokens.
        ours = rafter.moe(*step.leaves, step.top_k, return_routing=True)[1]
        theirs = moe_peers.choose(step.leaves[0], step.leaves[1], step.top_k)[0]
    own = list(step.contenders("rafter", rafter.moe, ours))
    return [
        *own[: 3 if by_pass else 1],
        next(step.contenders("grouped", moe_peers.grouped, theirs)),
    ]


def peak_mb(session: Session, case: Case, kernel: str) -> float:
    peaks = {(result.case, result.kernel): result.peak_memory_mb for result in session.results}
    return peaks[str(case), kernel] or torch.nan


def tflops(session: Session, case: Case, kernel: str, passes: int) -> float:
    return passes * case.forward_flops / session.microseconds(str(case), kernel) / 1e6


def table(session: Session) -> str:
    rows = []
    for case in (*CASES, SONIC):
        ours, peer = (session.microseconds(str(case), name) for name in ("rafter", "grouped"))
        rate = figure(tflops(session, case, "rafter", 3), 0)
        peaks = [figure(peak_mb(session, case, name), 0) for name in ("rafter", "grouped")]
        rows.append([str(case), figure(ours, 0), rate, figure(peer / ours), *peaks])
    header = ["Layer, tokens", "us", "TFLOP/s", "Over grouped", "Peak MB", "Grouped, peak MB"]
    return markdown_table(header, rows)


def bars(session: Session) -> list[Bar]:
    mean = geometric_mean(session.speedups(CASES, "rafter", "grouped"))
    saving = least(peak_mb(session, c, "grouped") / peak_mb(session, c, "rafter") for c in CASES)
    return [
        Bar("Forward plus backward, geometric mean, over grouped", 1.3, mean),
        Bar("Grouped's peak memory over ours, worst case", 1.0, saving),
        Bar("SonicMoE's shape, forward TFLOP/s", 450, tflops(session, SONIC, "rafter-forward", 1)),
        Bar(
            "SonicMoE's shape, backward TFLOP/s", 450, tflops(session, SONIC, "rafter-backward", 2)
        ),
    ]


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser(__doc__)
    options.set_defaults(rounds=7)
    chosen = options.parse_args(arguments)
    session = Session(chosen)
    for case in (*CASES, SONIC):
        tiny = Case(
            case.layer._replace(experts=min(case.layer.experts, 12), hidden=64, width=32), 48
        )
        run = tiny if chosen.smoke else case
        session.measure(str(case), run.tokens, contenders(run, by_pass=case == SONIC))
        torch.cuda.empty_cache()
    print(table(session))
    layers = {
        c.layer.name: c.layer._asdict() | {"dtype": str(c.layer.dtype)} for c in (*CASES, SONIC)
    }
    return session.finish(bars(session), {"layers": layers})


if __name__ == "__main__":
    sys.exit(main())
