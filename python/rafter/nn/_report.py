"""What quantising a model did to each layer."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class LayerReport:
    """Errors are relative, in the root of the mean square.

    Attributes:
        weight_error: How far the quantised weights are from the original ones.
        output_error: How far the model's output moves if this layer alone is quantised. It is None
            unless there was a probe.
    """

    name: str
    bytes_before: int
    bytes_after: int
    weight_error: float
    output_error: float | None

    @property
    def sensitivity(self) -> float:
        """The output's error if that was measured, and otherwise the weights'."""
        return self.weight_error if self.output_error is None else self.output_error


@dataclass(frozen=True, kw_only=True)
class Report:
    """Printing it gives a table.

    Attributes:
        layers: Those that were quantised, the most sensitive first.
        skipped: The reason for each layer that was left as it is.
    """

    format: str
    layers: tuple[LayerReport, ...]
    skipped: dict[str, str]

    def __str__(self) -> str:
        width = max(map(len, ["Layer", *(layer.name for layer in self.layers), *self.skipped]))
        lines = [f"{'Layer':{width}}  Weight error  Output error"]
        for layer in self.layers:
            output = "-" if layer.output_error is None else f"{layer.output_error:.2%}"
            lines.append(f"{layer.name:{width}}  {layer.weight_error:12.2%}  {output:>12}")
        lines += [f"{name:{width}}  skipped: {reason}" for name, reason in self.skipped.items()]
        before = sum(layer.bytes_before for layer in self.layers) / 1e6
        after = sum(layer.bytes_after for layer in self.layers) / 1e6
        lines.append(
            f"{len(self.layers)} layers went from {before:,.2f} MB to {after:,.2f} MB in "
            f"{self.format}."
        )
        return "\n".join(lines)
