"""One operator of torch.ops.rafter: its kernel, its shapes for tracing, and its gradient."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch.autograd import forward_ad

from rafter._quantized import QuantizedTensor
from rafter.ops._schema import Signature

Call: TypeAlias = SimpleNamespace  # An operator's arguments, and any kept results, by name.
Needed: TypeAlias = Mapping[str, tuple[torch.Size, torch.dtype]]
Formula: TypeAlias = Callable[..., dict[str, torch.Tensor | None]]
Unused: TypeAlias = Callable[[set[str]], Iterable[str]]

_LIBRARY = torch.library.Library("rafter", "FRAGMENT")  # type: ignore[no-untyped-call]


class Operator:
    """Defines torch.ops.rafter.`name`. Calling it takes the signature's arguments as keywords.

    Args:
        signature: See Signature.
        run: Computes the results, which are new tensors, from the arguments as keywords.
            A function that is `dispatched` must be unwrapped, or it could come back here.
        allocate: Takes a Call, and only makes results with the same shapes, strides and dtypes.
    """

    def __init__(
        self, name: str, signature: str, run: Callable[..., Any], allocate: Callable[[Call], Any]
    ) -> None:
        self.name, self.signature = name, Signature(signature)
        self._formula: Formula | None = None
        self._kept_results: Sequence[str] = ()
        self._unused: Unused | None = None
        self._tracked_form: Callable[..., Any] | None = None
        # Its name is the one that a result's grad_fn shows.
        self._node: Any = type("Rafter" + name.title().replace("_", ""), (_Node,), {})

        unflatten = self.signature.unflatten
        library: Any = _LIBRARY
        library.define(name + self.signature.schema, tags=[torch.Tag.pt2_compliant_tag])
        library.impl(name, lambda *flat: run(**unflatten(flat)), "CompositeExplicitAutograd")
        library.impl(name, self._differentiate, "Autograd", with_keyset=True)
        self.overload = getattr(torch.ops.rafter, name).default
        torch.library.register_fake(
            self.overload, lambda *flat: allocate(Call(**unflatten(flat))), lib=library
        )

    def __call__(self, **arguments: Any) -> Any:
        return self.overload(**self.signature.flatten(arguments))

    def gradient(
        self, *, results: Sequence[str] = (), unused: Unused | None = None
    ) -> Callable[[Formula], Formula]:
        """Decorates formula(call, needed, *result_gradients) -> {argument's name: its gradient}.

        `needed` has each tracked argument's shape and dtype, by name. The gradient of a result that
        the loss does not use is None. A needed name that the formula leaves out is an error for
        whoever calls backward, and None for it means zero.

        Args:
            results: The results that `call` holds beside the arguments.
            unused: Takes the needed names, and gives the arguments that become None, unkept.
        """

        def register(formula: Formula) -> Formula:
            self._formula, self._kept_results, self._unused = formula, results, unused
            return formula

        return register

    def when_tracked(self, form: Callable[..., Any]) -> Callable[..., Any]:
        """Decorates what runs in the operator's place where a gradient is wanted.

        It takes the arguments as keywords, and makes the same results out of operators that have
        gradients: a forward pass that keeps more, for instance.
        """
        self._tracked_form = form
        return form

    def _differentiate(self, keys: Any, *flat: Any) -> Any:
        if getattr(forward_ad, "_current_level", -1) >= 0:  # A tangent would be dropped.
            raise NotImplementedError(
                f"rafter.{self.name} has no derivative; call it outside dual_level"
            )
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*flat)):
            return self._below_autograd(keys, flat)
        if self._tracked_form is not None:
            return self._tracked_form(**self.signature.unflatten(flat))
        return self._node.apply(self, keys, *flat)

    def _below_autograd(self, keys: Any, flat: Sequence[Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self.overload.redispatch(keys & torch._C._after_autograd_keyset, *flat)


class _Node(torch.autograd.Function):
    """An operator's place in the graph of autograd."""

    @staticmethod
    def forward(context: Any, operator: Operator, keys: Any, *flat: Any) -> Any:
        results = operator._below_autograd(keys, flat)
        signature = operator.signature
        values = dict(zip(signature.names, signature.completed(flat), strict=True))
        tracked = zip(signature.names, context.needs_input_grad[2:], strict=False)
        context.needed = {
            name: (values[name].shape, values[name].dtype) for name, wanted in tracked if wanted
        }
        tensors = {name: value for name, value in values.items() if torch.is_tensor(value)}
        context.operator, context.values = operator, values | dict.fromkeys(tensors)
        if operator._formula is None:
            tensors = {}
        for name in operator._unused(set(context.needed)) if operator._unused else ():
            tensors.pop(name, None)
        outputs = results if isinstance(results, tuple) else (results,)
        for name in operator._kept_results:
            tensors[name] = outputs[signature.result_names.index(name)]
        context.saved_names = list(tensors)
        context.save_for_backward(*tensors.values())
        context.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(context: Any, *result_gradients: torch.Tensor | None) -> Any:
        operator, count = context.operator, len(context.needs_input_grad)
        arrived = [gradient for gradient in result_gradients if gradient is not None]
        if not arrived:
            return (None,) * count
        gradients = {}
        if operator._formula is not None:
            values = context.values | dict(
                zip(context.saved_names, context.saved_tensors, strict=True)
            )
            results = {name: values.pop(name) for name in operator._kept_results}
            call = Call(**operator.signature.unflatten(list(values.values())), **results)
            gradients = operator._formula(call, context.needed, *result_gradients)
        for name, (shape, dtype) in context.needed.items():
            if name not in gradients:
                message = _no_gradient(operator.name, f" for {name}")
                gradients[name] = _MISSING(
                    cause=arrived[0], shape=shape, dtype=dtype, message=message
                )
        names = operator.signature.names[: count - 2]
        return None, None, *(gradients[name] if name in context.needed else None for name in names)


def _no_gradient(operator: str, condition: str) -> str:
    return (
        f"rafter.{operator} has no backward pass{condition}; call it under torch.no_grad() or "
        "torch.inference_mode(), or detach what is tracked"
    )


def _refuse(message: str, **_: Any) -> None:
    raise NotImplementedError(message)


# An operator, since torch.compile traces the backward pass even for those who never run it.
_MISSING = Operator(
    "missing_gradient",
    "(Tensor cause, SymInt[] shape, ScalarType dtype, str message) -> (Tensor gradient)",
    _refuse,
    lambda call: call.cause.new_empty(call.shape, dtype=call.dtype),
)


def refuse_tracked(operator: str, *values: Any) -> None:
    """For a call that writes into the caller's memory, which is given no history."""
    if not torch.is_grad_enabled():
        return
    for value in values:
        for part in value._operand if isinstance(value, QuantizedTensor) else (value,):
            if isinstance(part, torch.Tensor) and part.requires_grad:
                raise NotImplementedError(_no_gradient(operator, " with out="))
