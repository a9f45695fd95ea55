"""A real model's logits on Rafter, and its perplexity with quantised weights.

Errors are the logits' distance from those of the stock model in FP32, relative to the size of
those. Without a GPU, Rafter's forms run on its reference, which takes minutes.
"""

import argparse
import copy
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from harness import Session, device, markdown_table
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import rafter.nn
import rafter.transformers

TEXT = Path(__file__).parents[1] / "tests/python/data/opticks.txt"


def forms(model: Any, formats: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    yield "Stock, BF16", model
    model.set_attn_implementation("rafter")
    yield "Rafter, BF16", model
    for format in formats:
        quantized = copy.deepcopy(model)
        rafter.nn.quantize_model(quantized, format)
        yield f"Rafter, {format.upper()}", quantized


class Score:
    """One form's totals over the windows of the text."""

    def __init__(self) -> None:
        self.tokens = self.agreed = 0
        self.loss = self.error = self.size = 0.0

    def add(self, logits: torch.Tensor, exact: torch.Tensor, targets: torch.Tensor) -> None:
        self.tokens += len(targets)
        self.loss += float(torch.nn.functional.cross_entropy(logits, targets, reduction="sum"))
        self.agreed += int((logits.argmax(-1) == exact.argmax(-1)).sum())
        self.error += float((logits - exact).square().sum())
        self.size += float(exact.square().sum())

    @property
    def relative_error(self) -> float:
        return math.sqrt(self.error / self.size)

    def row(self) -> list[str]:
        perplexity, agreed = math.exp(self.loss / self.tokens), self.agreed / self.tokens
        return [f"{perplexity:.2f}", f"{self.relative_error:.2%}", f"{agreed:.1%}"]


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--text", type=Path, default=TEXT, help="UTF-8; the default is Opticks")
    parser.add_argument("--tokens", type=int, default=1024, help="the most tokens to predict")
    parser.add_argument("--window", type=int, default=512, help="tokens that are read together")
    parser.add_argument("--layers", type=int, help="keep only the first layers")
    parser.add_argument(
        "--formats", nargs="*", choices=["nvfp4", "mxfp4", "fp8"], default=["nvfp4"]
    )
    options = parser.parse_args(arguments)
    for name in ("tokens", "window", "layers"):
        if (value := getattr(options, name)) is not None and value < 1:
            Session.refuse(f"--{name} is {value}; it must be at least 1")
    return options


@torch.no_grad()
def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    try:
        text = options.text.read_text(encoding="utf-8")
        config = AutoConfig.from_pretrained(options.model)
        config.num_hidden_layers = min(options.layers or sys.maxsize, config.num_hidden_layers)
        model = AutoModelForCausalLM.from_pretrained(
            options.model, config=config, dtype=torch.bfloat16, attn_implementation="eager"
        ).to(device())
        tokenizer = AutoTokenizer.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        Session.refuse(str(error))
    ids = torch.tensor(tokenizer(text).input_ids[: options.tokens + 1], device=device())
    if len(ids) < 2:
        Session.refuse(f"{options.text} has {len(ids)} tokens; it must have at least 2")
    windows = list(zip(ids[:-1].split(options.window), ids[1:].split(options.window), strict=True))

    wide = copy.deepcopy(model).float()
    exact = [wide(inputs[None]).logits[0] for inputs, _ in windows]
    scores = {"Stock, FP32": Score()}
    for logits, (_, targets) in zip(exact, windows, strict=True):
        scores["Stock, FP32"].add(logits, logits, targets)
    for name, form in forms(model, options.formats):
        print(name, file=sys.stderr)
        scores[name] = Score()
        for wanted, (inputs, targets) in zip(exact, windows, strict=True):
            scores[name].add(form(inputs[None]).logits[0].float(), wanted, targets)

    rows = ([name, *score.row()] for name, score in scores.items())
    print(markdown_table(["Form", "Perplexity", "Logits' error", "Same next token"], rows))
    print(
        f"{options.model}, {config.num_hidden_layers} layers, on {device()}; {len(ids) - 1} tokens "
        f"of {options.text.name} in windows of {options.window}"
    )
    return int(
        not scores["Rafter, BF16"].relative_error <= 2 * scores["Stock, BF16"].relative_error
    )


if __name__ == "__main__":
    sys.exit(main())
