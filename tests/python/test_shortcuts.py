"""The extension's shortcuts against the Python functions that they stand in for."""

import inspect
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves

import rafter


def usual_calls(device):
    def normal(*shape):
        return (torch.randn(*shape, device=device) / 4).bfloat16()

    def integers(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    x, w, q, kv = normal(2, 3, 64), normal(32, 64), normal(2, 5, 4, 16), normal(2, 7, 2, 16)
    gate_up, down, router = normal(4, 64, 64), normal(4, 64, 32), normal(4, 64)
    ids, weights = rafter.route(x[..., :4], 2)
    routing = {"score": "sigmoid", "renormalize": False, "selection_bias": normal(4), "groups": 2}
    routing |= {"top_groups": 1, "routed_scale": 2.5, "expert_scales": normal(4)}
    layer = {"activation": "clamped_swiglu", "interleaved": True, "weight_on_input": True}
    layer |= {"gate_up_bias": normal(4, 64), "down_bias": normal(4, 64), "shared_gate": normal(64)}
    layer |= {"shared_gate_up": gate_up[0], "shared_down": rafter.quantize(down[1])}
    layer |= {"shared_gate_up_bias": normal(64), "shared_down_bias": normal(64)}
    packed = {"cu_seqlens_q": integers(0, 4, 10), "cu_seqlens_k": integers(0, 9, 14)}
    paged = {"page_table": integers([1], [0]), "kv_lens": integers(7, 3), "splits": 2}
    scores = {"window": (2, 1), "top_left": True, "scale": 0.0, "softcap": 3, "sinks": normal(4)}
    fp8 = kv.to(torch.float8_e4m3fn)
    return [
        (rafter.linear, (x, w), {"bias": normal(32), "scale": 0.5, "out_dtype": torch.float32}),
        (rafter.linear, (x[0, 0],), {"w": rafter.quantize(w, "mxfp4"), "out": normal(32)}),
        (rafter.linear, (rafter.quantize(x), rafter.quantize(w)), {}),
        (rafter.linear, (x.half(), rafter.quantize(w, "fp8")), {}),
        (rafter.linear, (x.transpose(0, 1), rafter.quantize(w, "fp8")), {"bias": normal(32)}),
        (rafter.linear, (x[0, 0], rafter.quantize(w, "fp8")), {}),
        (rafter.linear, (x[0], gate_up), {"group_ends": integers(1, 1, 2, 3)}),
        (rafter.attention, (q, kv, kv), {"causal": True, "return_lse": True}),
        (rafter.attention, (q, kv, kv), scores),
        (rafter.attention, (q, fp8, fp8), paged | {"k_descale": 0.5, "v_descale": 2.0}),
        (
            rafter.attention,
            tuple(part.flatten(0, 1) for part in (q, kv, kv)),
            packed | {"max_seqlen_q": 6, "max_seqlen_k": 9, "return_lse": True},
        ),
        (rafter.route, (x[..., :4], 2), routing),
        (rafter.experts, (x, gate_up, down, ids, weights), layer),
        (rafter.moe, (x, router, rafter.quantize(gate_up), down), {"top_k": 2}),
        (
            rafter.moe,
            (x, router, gate_up, down, 2),
            routing
            | layer
            | {"router_bias": normal(4), "router_input": -x, "return_routing": True},
        ),
        (rafter.QuantizedTensor.dequantize, (rafter.quantize(x),), {}),
        (rafter.QuantizedTensor.dequantize, (rafter.quantize(w, "fp8"), torch.float16), {}),
        *(
            (rafter.quantize, (values, *format), {})
            for values in (x, x[0], x[0, 0])
            for format in [(), ("mxfp4",), ("fp8",)]
        ),
    ]


def parts_of(result):
    if isinstance(result, rafter.QuantizedTensor):
        return repr(result), result.shape, *parts_of(result._operand)
    return [
        (part.dtype, part.shape, part.stride(), part.flatten().view(torch.uint8).tolist())
        if torch.is_tensor(part)
        else part
        for part in tree_leaves(result)
    ]


def test_they_take_the_usual_calls_and_give_the_same_bits(device):
    entered = set()
    for function, args, kwargs in usual_calls(device):
        sys.setprofile(lambda frame, *_: entered.add(frame.f_code))
        try:
            result = function(*args, **kwargs)
        finally:
            sys.setprofile(None)
        assert inspect.unwrap(function).__code__ not in entered
        assert parts_of(result) == parts_of(inspect.unwrap(function)(*args, **kwargs))


def test_a_remembered_workspace_size_gives_way_to_a_larger_one(device):
    shapes = [(37, 64), (24, 64), (24, 64, 64), (24, 64, 32)]
    arrays = [(torch.randn(shape, device=device) / 4).bfloat16() for shape in shapes]
    for top_k in (1, 24, 1):  # The arrays that a size is remembered by do not show it.
        expected, _, _ = rafter.moe(*arrays, top_k, return_routing=True)
        assert torch.equal(inspect.unwrap(rafter.moe)(*arrays, top_k), expected)


def outcome(function, args, kwargs):
    try:
        return parts_of(function(*args, **kwargs))
    except Exception as error:
        return type(error), str(error).splitlines()[0]


def test_an_odd_argument_has_the_same_outcome():
    odd = [None, 0, -2, 2**70, 0.0, True, "row", (1,), [1, 2], torch.ones(()), torch.ones(0, 64)]
    odd += [torch.ones(3, 2, 2), torch.float16]
    for function, args, kwargs in usual_calls("cpu"):
        signature = inspect.signature(function)
        named = signature.bind(*args, **kwargs).arguments
        for name in signature.parameters:
            for value in odd:
                call = (), named | {name: value}
                expected = outcome(inspect.unwrap(function), *call)
                assert outcome(function, *call) == expected, (function, name, value)


def test_python_refuses_a_wrong_list_of_arguments():
    x = torch.ones(2, 16).half()
    for args, kwargs in [((x,), {}), ((x, x, x), {}), ((x, x), {"w": x}), ((x, x), {"top_k": 1})]:
        with pytest.raises(TypeError, match=r"linear\(\)"):
            rafter.linear(*args, **kwargs)


def test_no_reference_is_kept_or_lost():
    for function, args, kwargs in usual_calls("cpu"):
        given = [value for value in (*args, *kwargs.values()) if torch.is_tensor(value)]
        before = list(map(sys.getrefcount, given))
        result, plain = function(*args, **kwargs), inspect.unwrap(function)(*args, **kwargs)
        assert sys.getrefcount(result) == sys.getrefcount(plain)
        del result, plain
        assert list(map(sys.getrefcount, given)) == before


@pytest.mark.gpu
def test_results_are_ordinary_tensors_of_pytorchs_allocator():
    x = torch.ones(1 << 20, 16, device="cuda").half()
    before = torch.cuda.memory_allocated()
    result = rafter.linear(x, x[:16])
    assert torch.cuda.memory_allocated() - before == result.nbytes
    assert result.untyped_storage().resizable()
    with pytest.raises(torch.OutOfMemoryError):
        rafter.linear(x, x)
