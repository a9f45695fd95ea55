"""All that depends on whether an array belongs to PyTorch or to NumPy.

Neither is imported on the caller's behalf: whoever passes a tensor has already imported its
framework. The extension calls `export`, `contiguous_copy`, `current_stream` and `empty`.
"""

import functools
import importlib
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

from rafter import _native

Array: TypeAlias = Any
DType: TypeAlias = Any  # A framework's dtype, or its name.

# NumPy has these only through ml_dtypes, and does not export them through DLPack.
_EXTENDED_PREFIXES = ("bfloat", "float8", "float4")


def is_torch(array: Array) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def _is_numpy(array: Array) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(array, numpy.ndarray)


def default_framework() -> str:
    return "torch" if sys.modules.get("torch") else "numpy"


def adopt(name: str, array: Any) -> Array:
    """Returns a PyTorch tensor or a NumPy array as it is, and views any other DLPack array."""
    if is_torch(array) or _is_numpy(array):
        return array
    if not hasattr(array, "__dlpack__"):
        raise TypeError(
            f"{name} has type {type(array).__name__}; it must be a PyTorch tensor, a NumPy array "
            "or another array with __dlpack__"
        )
    return importlib.import_module(default_framework()).from_dlpack(array)


def dtype_name(dtype: DType) -> str:
    """The name that both frameworks use, such as "bfloat16"."""
    if isinstance(dtype, type) and "numpy" in sys.modules:
        dtype = sys.modules["numpy"].dtype(dtype)
    return str(dtype).removeprefix("torch.")


@functools.cache
def dtype_in(framework: str, dtype: DType) -> DType:
    name = dtype_name(dtype)
    module = importlib.import_module(framework)
    if framework == "torch":
        if not isinstance(getattr(module, name, None), module.dtype):
            raise TypeError(f"{dtype!r} is no dtype of this PyTorch")
        return getattr(module, name)
    if name.startswith(_EXTENDED_PREFIXES):
        try:
            importlib.import_module("ml_dtypes")
        except ImportError:
            raise TypeError(f"NumPy has no {name}; install ml_dtypes, or use PyTorch") from None
    return module.dtype(name)


def empty(like: Array, shape: Sequence[int], dtype: DType | None = None) -> Array:
    """A new contiguous array in the framework, and on the device, of `like`."""
    if not is_torch(like):
        dtype = like.dtype if dtype is None else dtype_in("numpy", dtype)
        return sys.modules["numpy"].empty(shape, dtype)
    dtype = like.dtype if dtype is None else dtype_in("torch", dtype)
    tensor = _native.empty(like, shape, dtype)
    return like.new_empty(shape, dtype=dtype) if tensor is None else tensor


def output(
    like: Array, shape: Sequence[int], dtype: DType | None, default_dtype: DType | None, out: object
) -> Array:
    """Allocates a result, or checks the caller's `out` against the shape and any `dtype`."""
    if out is None:
        return empty(like, shape, default_dtype if dtype is None else dtype)
    array = adopt("out", out)
    check_out_shape(array.shape, shape)
    check_out_dtype(array.dtype, dtype)
    return array


def check_out_shape(own: Sequence[int], required: Sequence[int]) -> None:
    if own != required:
        raise ValueError(f"out has shape {list(own)}; it must be {list(required)}")


def check_out_dtype(own: DType, asked: DType | None) -> None:
    if asked is not None and asked != own and dtype_name(asked) != dtype_name(own):
        raise ValueError(
            f"out has dtype {dtype_name(own)}, and {dtype_name(asked)} was asked for; give one of "
            "the two"
        )


def from_buffer(framework: str, buffer: Any, dtype: str, shape: Sequence[int]) -> Array:
    """An array that shares the bytes of `buffer` and keeps it alive."""
    module = importlib.import_module(framework)
    if len(buffer) == 0:
        return module.empty(shape, dtype=dtype_in(framework, dtype))
    return module.frombuffer(buffer, dtype=dtype_in(framework, dtype)).reshape(shape)


def as_bytes(array: Array) -> Array:
    return array.view(sys.modules["torch" if is_torch(array) else "numpy"].uint8)


def as_float32(array: Array) -> Array:
    return array.float() if is_torch(array) else array.astype("float32", copy=False)


def to_device(array: Array, device: Any) -> Array:
    """Moves an array. NumPy has only the host, so anywhere else it becomes a PyTorch tensor."""
    if is_torch(array):
        if array.element_size() > 1:
            return array.to(device)
        return as_bytes(array).to(device).view(array.dtype)  # PyTorch cannot copy every such dtype.
    if str(device) == "cpu":
        return array
    host = as_bytes(array) if array.itemsize == 1 else array
    return importlib.import_module("torch").tensor(host, device=device)


def contiguous_copy(name: str, array: object) -> Array:
    source = adopt(name, array)
    if is_torch(source):
        return source.detach().clone(memory_format=sys.modules["torch"].contiguous_format)
    return source.copy(order="C")


def current_stream(gpu_index: int) -> int:
    return int(sys.modules["torch"].cuda.current_stream(gpu_index).cuda_stream)


def export(name: str, array: object, writable: bool) -> tuple[object, str]:
    """A DLPack capsule and the dtype's name, for arrays without DLPack's table of C functions."""
    source = adopt(name, array)
    dtype = dtype_name(source.dtype)
    try:
        if is_torch(source):
            # Unlike __dlpack__, this neither synchronises nor minds which GPU is current.
            plain = as_bytes(source.detach()) if source.element_size() == 1 else source.detach()
            return sys.modules["torch"].utils.dlpack.to_dlpack(plain), dtype
        if dtype.startswith(_EXTENDED_PREFIXES):
            source = source.view(f"uint{8 * source.itemsize}")
        if source.flags.writeable:
            return source.__dlpack__(), dtype
        if writable:
            raise ValueError(f"{name} is read-only; it must be writable")
        try:
            return source.__dlpack__(max_version=(1, 0)), dtype
        except TypeError:  # Before 2.1, NumPy exports only what is writable.
            return source.copy().__dlpack__(), dtype
    except (BufferError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be shared through DLPack: {error}") from error
