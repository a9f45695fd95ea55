"""Qwen3-30B-A3B in transformers, on Rafter and on SDPA with grouped_mm. It needs 70 GB.

The weights are random. Both forms are one model with its two settings switched, and take turns.
That model is then quantised in place, and timed again. Prefill is eager, as `generate` runs it, and
a decoding step is a CUDA graph over a static cache.
"""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import harness
import torch
from harness import Bar, Contender, Session, device, figure, markdown_table
from transformers import AutoModelForCausalLM, Qwen3MoeConfig, StaticCache

import rafter.nn
import rafter.transformers

SIZES = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
SMOKE_SIZES = dict(zip(SIZES, [64, 32, 2, 1, 16, 4, 4, 16], strict=True))
LAYERS = 48
# Attention and experts. While it decodes, `generate` itself changes grouped_mm to batched_mm.
SETTINGS = {
    "stock": ("sdpa", "grouped_mm"),
    "batched": ("sdpa", "batched_mm"),
    "rafter": ("rafter", "rafter"),
    "rafter-nvfp4": ("rafter", "rafter"),
}
# Relative errors. Each NVFP4 matrix is about a tenth off, and attention has four.
BF16_ERROR_BOUND, NVFP4_ERROR_BOUND = 0.03, 0.35


@dataclass(frozen=True)
class Case:
    phase: str
    batch: int
    length: int  # Of the prompt, or of the cache.

    def __str__(self) -> str:
        return f"{self.phase}, {self.batch} x {self.length}"

    @property
    def tokens(self) -> int:
        return self.batch * (self.length if self.phase == "prefill" else 1)


CASES = [
    Case("prefill", 1, 512),
    Case("prefill", 1, 4096),
    Case("prefill", 8, 1024),
    Case("decode", 1, 1024),
    Case("decode", 1, 8192),
    Case("decode", 16, 1024),
]
SMOKE_CASES = [Case("prefill", 2, 5), Case("decode", 2, 7)]


def build_model(sizes: dict[str, int], layers: int) -> Any:
    """With the usual initialiser all tokens would soon be alike, and take the same few experts."""
    config = Qwen3MoeConfig(**sizes, num_hidden_layers=layers, norm_topk_prob=True)
    with torch.device(device()):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    model.requires_grad_(False).model.embed_tokens.weight.normal_()
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight /= math.sqrt(2 * LAYERS)
    return model.eval()


def weight_bytes(model: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in model.state_dict().values())


def filled_cache(model: Any, case: Case, generator: torch.Generator) -> tuple[Any, torch.Tensor]:
    """A cache of random keys and values, and the one tensor that holds all its layers' lengths."""
    config = model.config
    cache: Any = StaticCache(config, max_cache_len=case.length)
    heads = (config.num_key_value_heads, config.head_dim)
    cache.early_initialization(case.batch, *heads, torch.bfloat16, torch.device(device()))
    lengths = torch.zeros(len(cache.layers), dtype=torch.int64, device=device())
    for layer, length in zip(cache.layers, lengths, strict=True):
        layer.keys.normal_(generator=generator)
        layer.values.normal_(generator=generator)
        layer.cumulative_length = length
    return cache, lengths


def step_for(model: Any, case: Case) -> Callable[[], torch.Tensor]:
    """Gives the last logits. Each call is the same, and so are those of another step_for."""
    generator = torch.Generator(device()).manual_seed(0)
    ids = torch.randint(
        model.config.vocab_size,
        (case.batch, case.tokens // case.batch),
        generator=generator,
        device=device(),
    )
    if case.phase == "prefill":
        return lambda: model(ids, logits_to_keep=1).logits
    cache, lengths = filled_cache(model, case, generator)

    def decode() -> Any:
        lengths.fill_(case.length - 1)
        return model(ids, past_key_values=cache).logits

    return decode


class Checker:
    """Judges a run by its first attention and its last experts, for the batch's last token.

    The logits cannot serve: among random weights, rounding soon sends a token to other experts.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        experts = model.model.layers[-1].mlp.experts
        self._gate_up, self._down = experts.gate_up_proj.cpu(), experts.down_proj.cpu()

    def watch(self, step: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Runs a step. Gives the two results side by side, and the experts' inputs."""
        layers, seen = self.model.model.layers, []
        hooks = [
            module.register_forward_hook(lambda _, inputs, result: seen.append((inputs, result)))
            for module in (layers[0].self_attn, layers[-1].mlp.experts)
        ]
        step()
        for hook in hooks:
            hook.remove()
        (_, (attention, _)), (inputs, experts) = seen
        return torch.stack([attention[-1, -1], experts[-1]]), [part[-1].clone() for part in inputs]

    def error(
        self, results: torch.Tensor, inputs: list[torch.Tensor], attention: torch.Tensor
    ) -> float:
        """From the stock model's `attention`, and from the BF16 experts computed in FP32."""
        x, ids, weights = (part.cpu() for part in inputs)
        gate, up = (self._gate_up[ids].float() @ x.float()).chunk(2, dim=1)
        outputs = self._down[ids].float() @ (torch.nn.functional.silu(gate) * up)[..., None]
        expected = torch.stack([attention.float().cpu(), weights.float() @ outputs[..., 0]])
        return float(((results.cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max())


class Comparison:
    def __init__(self, session: Session, model: Any) -> None:
        self.session, self.model, self._checker = session, model, Checker(model)
        self._resident_bytes: dict[tuple[str, str], int] = {}  # The weights, and any static cache.
        self._stock_attention: dict[Case, torch.Tensor] = {}

    def _contender(self, kernel: str, case: Case, step: Callable[[], torch.Tensor]) -> Contender:
        config, inputs = self.model.config, []

        def run(_copy: int) -> torch.Tensor:
            config._attn_implementation, config._experts_implementation = SETTINGS[kernel]
            results, inputs[:] = self._checker.watch(step)
            return results

        def error_share(results: torch.Tensor, _copy: int) -> float:
            error = self._checker.error(results, inputs, self._stock_attention[case])
            return error / (NVFP4_ERROR_BOUND if "nvfp4" in kernel else BF16_ERROR_BOUND)

        if kernel == "stock":
            self._stock_attention[case] = run(0)[0]
        return Contender(kernel, run, 1, error_share, eager=case.phase == "prefill")

    def measure(self, case: Case, kernels: Sequence[str]) -> None:
        step = step_for(self.model, case)
        resident = torch.cuda.memory_allocated() if device() == "cuda" else weight_bytes(self.model)
        self._resident_bytes |= {(str(case), kernel): resident for kernel in kernels}
        contenders = [self._contender(kernel, case, step) for kernel in kernels]
        self.session.measure(str(case), case.tokens, contenders)
        torch.cuda.empty_cache()

    def table(self, cases: Sequence[Case]) -> str:
        session, rows = self.session, []
        for case in cases:
            for result in (result for result in session.results if result.case == str(case)):
                peak = (
                    self._resident_bytes[result.case, result.kernel] + 1e6 * result.peak_memory_mb
                )
                rate = 1e6 * case.tokens / result.microseconds
                ratio = session.speedups([case], result.kernel, "stock")[0]
                figures = [figure(result.microseconds / 1e3), figure(rate, 0), figure(ratio)]
                rows.append([result.case, result.kernel, *figures, figure(peak / 1e9)])
        return markdown_table(["Case", "Form", "ms", "Tokens/s", "Over stock", "Peak, GB"], rows)


@torch.no_grad()
def main(arguments: Sequence[str] | None = None) -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("--layers", type=int, default=LAYERS, help="fewer, for a smaller GPU")
    parser.set_defaults(rounds=7)
    options = parser.parse_args(arguments)
    if options.layers < 1:
        Session.refuse(f"--layers is {options.layers}; it must be at least 1")
    session = Session(options)
    cases = SMOKE_CASES if options.smoke else CASES
    model = build_model(SMOKE_SIZES if options.smoke else SIZES, options.layers)
    comparison = Comparison(session, model)

    for case in cases:
        comparison.measure(case, ["stock", "rafter", *["batched"] * (case.phase == "decode")])
    sizes = {"bf16": weight_bytes(model)}
    rafter.nn.quantize_model(model, "nvfp4")
    sizes["nvfp4"] = weight_bytes(model)
    for case in cases:
        comparison.measure(case, ["rafter-nvfp4"])

    print(comparison.table(cases))
    print(
        f"The weights take {sizes['bf16'] / 1e9:.2f} GB, and {sizes['nvfp4'] / 1e9:.2f} in NVFP4.\n"
    )
    bars = [
        Bar(f"{case}, over stock", 1.2, *session.speedups([case], "rafter", "stock"))
        for case in cases
    ]
    bars += [
        Bar(f"{case}, NVFP4 over our BF16", 1, *session.speedups([case], "rafter-nvfp4", "rafter"))
        for case in cases
        if case.phase == "decode"
    ]
    bars.append(Bar("BF16 weights' bytes over NVFP4's", 3, sizes["bf16"] / sizes["nvfp4"]))
    return session.finish(bars, {"layers": options.layers, "weight_bytes": sizes})


if __name__ == "__main__":
    sys.exit(main())
