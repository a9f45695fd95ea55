"""How tensors, streams, graphs and gradients cross between a framework and the library."""

import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from plain_fp4 import assert_product, random_quantized
from torch.autograd import forward_ad

import rafter


class WithoutTable(torch.Tensor):
    """A tensor as PyTorch before 2.11 gives it."""

    __dlpack_c_exchange_api__ = None


class Foreign:
    """An array of some other library."""

    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__
        self.__dlpack_device__ = tensor.__dlpack_device__


WRAPPERS = [lambda tensor: tensor, lambda tensor: tensor.as_subclass(WithoutTable)]


def test_numpy_never_imports_torch():
    program = """
import sys
import rafter
assert "numpy" not in sys.modules
import numpy as np
rng = np.random.default_rng(0)
w = rafter.quantize(rng.standard_normal((8, 64), np.float32))
x = rng.standard_normal((3, 64)).astype(np.float16)
y = rafter.linear(x, w, out_dtype=np.float32, scale=np.float32(2))
np.testing.assert_allclose(y, 2 * x.astype(np.float64) @ w.dequantize().T, atol=1e-4)
assert rafter.linear(rafter.quantize(x), w).dtype == np.float32
v = x.reshape(3, 1, 8, 8)
assert (rafter.attention(v, v, v) == v).all()
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_numpy_views_and_read_only_arrays():
    w, values = random_quantized((8, 64))
    x = torch.randn(3, 64).half()
    reversed_rows = x.numpy()[::-1]
    reversed_rows.flags.writeable = False
    assert_product(torch.from_numpy(rafter.linear(reversed_rows, w)), x.flip(0), values)
    with pytest.raises(ValueError, match="out is read-only"):
        rafter.linear(x, w, out=np.broadcast_to(np.float32(0), (3, 8)))
    with pytest.raises(ValueError, match="x cannot be shared"):
        rafter.linear(x.numpy().astype(">f2"), w)


def test_numpy_bfloat16():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    w, _ = random_quantized((8, 64))
    x = torch.randn(3, 64).bfloat16()
    y = rafter.linear(x.float().numpy().astype(ml_dtypes.bfloat16), w)
    assert y.dtype == ml_dtypes.bfloat16
    assert (y.astype(np.float32) == rafter.linear(x, w).float().numpy()).all()


@pytest.mark.parametrize("wrap", [WRAPPERS[1], Foreign])
def test_arrays_without_the_exchange_table(device, wrap):
    w, values = random_quantized((8, 64), device=device)
    w = rafter.QuantizedTensor(wrap(w.codes), wrap(w.scales.view(torch.float8_e4m3fn)), 0.125)
    x = torch.randn(3, 80, device=device).bfloat16()[1:, 16:]
    bias, out = torch.randn(8, device=device), torch.empty(2, 8, device=device)
    rafter.linear(wrap(x), w, bias=wrap(bias), out=wrap(out))
    assert_product(out, x, values, bias=bias.double())


def test_calls_keep_no_reference():
    w, _ = random_quantized((8, 64))
    arrays = [np.ones((3, 128), np.float16)[:, ::2], torch.ones(8), w.codes]
    before = [sys.getrefcount(array) for array in arrays]
    for _ in range(3):
        rafter.linear(arrays[0], w, bias=arrays[1])
        with pytest.raises(ValueError):
            rafter.linear(arrays[0], w, bias=arrays[1][1:])
    assert [sys.getrefcount(array) for array in arrays] == before


def test_threads(device):
    w, values = random_quantized((64, 256), device=device)
    inputs = torch.randn(16, 9, 256, device=device).half()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: rafter.linear(x, w), inputs))
    assert_product(torch.stack(results), inputs, values)


@pytest.mark.parametrize(
    "operator",
    [
        lambda x, w: rafter.linear(x.detach(), w, scale=x[0].float()),
        lambda x, w: rafter.linear(rafter.quantize(2 * x), w),
        lambda x, w: rafter.linear(x.detach(), rafter.quantize(2 * x)),
        lambda x, w: rafter.quantize(2 * x).dequantize(),
    ],
)
@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # PyTorch's own, in forward mode.
def test_a_gradient_is_an_error(operator):
    w, _ = random_quantized((64, 64))
    x = torch.randn(64, 64).half().requires_grad_()
    y = operator(x, w)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        (y + x).sum().backward()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            untracked = operator(x, w)
        assert not untracked.requires_grad
        assert torch.equal(untracked, y)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no derivative"):
        operator(forward_ad.make_dual(x, x), w)


@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_a_learned_scale_has_no_gradient():
    q, scale = torch.ones(1, 2, 1, 8).half(), torch.tensor(0.1, requires_grad=True)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        rafter.attention(q, q, q, scale=scale).sum().backward()


def test_tracked_tensors_and_out():
    layer = torch.nn.Linear(64, 8)
    w = rafter.quantize(layer.weight)
    x, out = torch.ones(3, 64).half(), torch.zeros(3, 8)
    assert not rafter.linear(x, w).requires_grad
    with pytest.raises(NotImplementedError, match="no backward pass"):
        rafter.linear(x, w, bias=layer.bias, out=out)
    assert not out.any()


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", WRAPPERS)
def test_runs_on_the_current_stream(wrap):
    w, values = random_quantized((256, 512), device="cuda")
    x = torch.zeros(16, 512, dtype=torch.float16, device="cuda")
    rafter.linear(x, w)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # A call on another stream would still see the zeros.
        x.fill_(1)
        y = rafter.linear(wrap(x), w)
    torch.cuda.synchronize()
    assert_product(y, x, values)


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_graph_survives_larger_eager_calls(wrap):
    w, _ = random_quantized((256, 4096), device="cuda")
    x = torch.zeros(8, 4096, dtype=torch.bfloat16, device="cuda")

    def layer(x):
        return rafter.linear(x, w) + rafter.linear(rafter.quantize(x), w)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(wrap(x))
    layer(x.repeat(512, 1))
    canaries = [torch.full((2**size,), 7.0, device="cuda") for size in range(8, 24)]
    x.normal_()
    graph.replay()
    assert torch.equal(y, layer(x))
    assert all((canary == 7).all() for canary in canaries)


@pytest.mark.parametrize("example", sorted(Path(__file__).parents[2].glob("examples/*.py")))
def test_examples_check_their_own_results(example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    assert "error" in capsys.readouterr().out
