"""Where an array's bytes lie, whichever framework made it."""

from __future__ import annotations

import ctypes
import errno
import math
import sys
from typing import Any, NamedTuple

import numpy

from ._structs import HOST
from .errors import _error, _invalid

_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_HOST_DEVICES, _DLPACK_GPU_DEVICES = (1, 3), (2, 13)
_DLPACK_BOOL, _DLPACK_READ_ONLY = 6, 1


class DType(NamedTuple):
    name: str
    itemsize: int


def dtype_of(dtype: Any) -> DType:
    """Takes a name, or a type of NumPy, CuPy or PyTorch."""
    if isinstance(dtype, DType):
        return dtype
    name = str(dtype).removeprefix("torch.")
    if name == "bfloat16" or name.startswith("float8"):
        return DType(name, 2 if name == "bfloat16" else 1)
    try:
        known = numpy.dtype(name if str(dtype).startswith("torch.") else dtype)
    except TypeError:
        raise _invalid(f"{dtype!r} is no element type; give one such as 'float32'") from None
    if known.hasobject or not known.itemsize:
        raise _invalid(f"elements of type {known} are not plain bytes, and cannot be copied")
    return DType(str(known), known.itemsize)


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def runs(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[list[tuple[int, int]], int]:
    """The fewest (count, stride) dimensions that walk the same bytes, and how many lie at each point."""
    if 0 in shape:
        return [], 0
    dims = [(itemsize, 1)]
    for count, stride in zip(reversed(shape), reversed(strides)):
        if count == 1:
            continue
        if stride < 0:
            raise _invalid("the array has a negative stride; make a contiguous copy of it")
        inner_count, inner_stride = dims[-1]
        if stride == inner_count * inner_stride:
            dims[-1] = (inner_count * count, inner_stride)
        else:
            dims.append((count, stride))
    return dims[:0:-1], dims[0][0]


def span(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> int:
    """From the first byte to the last."""
    dims, run = runs(shape, strides, itemsize)
    return run + sum((count - 1) * stride for count, stride in dims)


class Array(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: DType
    device: int
    writable: bool
    owner: object  # keeps the bytes alive
    typed: bool = True  # bytes and the like have no shape to compare

    @property
    def span(self) -> int:
        return span(self.shape, self.strides, self.dtype.itemsize)


class _Tensor(NamedTuple):
    tensor: Any


class _DLTensor(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    ]


class _DLVersioned(ctypes.Structure):
    _fields_ = [
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    ]


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _from_dlpack(source: Any) -> Array:
    """The capsule is left unconsumed, so that it frees its tensor when it goes."""
    device_type, device = source.__dlpack_device__()
    if device_type not in _DLPACK_HOST_DEVICES + _DLPACK_GPU_DEVICES:
        raise _invalid(f"the array is on DLPack device type {int(device_type)}; move it to the host or a CUDA GPU")
    on_gpu = device_type in _DLPACK_GPU_DEVICES
    options = {"stream": -1} if on_gpu else {}
    try:
        capsule = source.__dlpack__(max_version=(1, 0), copy=False, **options)
    except TypeError:
        capsule = source.__dlpack__(**options)
    name = _capsule_name(capsule)
    if name == b"dltensor_versioned":
        versioned = _DLVersioned.from_address(_capsule_pointer(capsule, name))
        tensor, writable = versioned.tensor, not versioned.flags & _DLPACK_READ_ONLY
    elif name == b"dltensor":
        tensor, writable = _DLTensor.from_address(_capsule_pointer(capsule, name)), True
    else:
        raise _invalid("the array's DLPack capsule has been consumed already")
    if tensor.bits % 8 or tensor.lanes != 1:
        raise _invalid("the array's elements are not whole bytes; view it as uint8")
    kind = _DLPACK_KINDS.get(tensor.code, f"dlpack{tensor.code}_")
    dtype = DType("bool" if tensor.code == _DLPACK_BOOL else f"{kind}{tensor.bits}", tensor.bits // 8)
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.strides:
        strides = tuple(stride * dtype.itemsize for stride in tensor.strides[: tensor.ndim])
    else:
        strides = dense_strides(shape, dtype.itemsize)
    address = (tensor.data or 0) + tensor.byte_offset
    return Array(address, shape, strides, dtype, device if on_gpu else HOST, writable, (source, capsule))


def _from_torch(tensor: Any) -> Array:
    """PyTorch's DLPack export refuses parameters, and tensors on another than the current GPU."""
    if tensor.device.type not in ("cpu", "cuda") or str(tensor.layout) != "torch.strided":
        raise _invalid(f"the tensor is {tensor.layout} on {tensor.device}; make it dense, on the CPU or a CUDA GPU")
    if tensor.is_conj() or tensor.is_neg() or (tensor.numel() and not tensor.data_ptr()):
        raise _invalid("the tensor's memory does not hold its values; pass a plain tensor, such as its clone()")
    dtype = DType(str(tensor.dtype).removeprefix("torch."), tensor.element_size())
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    device = tensor.device.index if tensor.is_cuda else HOST
    array = Array(tensor.data_ptr(), tuple(tensor.shape), strides, dtype, device, True, _Tensor(tensor.detach()))
    if tensor.numel() and tensor.storage_offset() * dtype.itemsize + array.span > tensor.untyped_storage().nbytes():
        raise _invalid("the tensor's storage has been shrunk or freed; pass a tensor that has its memory")
    return array


def has_moved(array: Array) -> bool:
    """PyTorch frees a storage's memory on resize_() and share_memory_(), whoever refers to it."""
    return isinstance(array.owner, _Tensor) and array.owner.tensor.data_ptr() != array.address


def forbid_resizing(array: Array) -> None:
    """PyTorch does so for a storage that NumPy has seen, and offers no way for a GPU's."""
    if isinstance(array.owner, _Tensor) and array.device == HOST:
        torch = sys.modules["torch"]
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(array.owner.tensor.untyped_storage()).numpy()


def _from_numpy(array: Any, typed: bool) -> Array:
    address, read_only = array.__array_interface__["data"]
    return Array(address, array.shape, array.strides, dtype_of(array.dtype), HOST, not read_only, array, typed)


def describe(source: Any) -> Array:
    if isinstance(source, numpy.ndarray):
        return _from_numpy(source, True)
    torch = sys.modules.get("torch")
    if torch and isinstance(source, torch.Tensor):
        return _from_torch(source)
    if hasattr(source, "__dlpack__"):
        return _from_dlpack(source)
    try:
        memory = memoryview(source)
    except TypeError:
        raise TypeError(f"a {type(source).__name__} is no array; pass one with DLPack or the buffer protocol") from None
    return _from_numpy(numpy.asarray(memory), memory.format != "B" or memory.ndim != 1)


def require_writable(array: Array, role: str) -> None:
    if not array.writable:
        raise _error(errno.EACCES, f"the {role} is read-only; pass a writable array")
    if any(count > 1 and stride == 0 for count, stride in zip(array.shape, array.strides)) and 0 not in array.shape:
        raise _invalid(f"the {role} is an expanded view whose elements share memory; pass one with its own")


def dense(source: Any, role: str, written: bool) -> Array:
    array = describe(source)
    if written:
        require_writable(array, role)
    if runs(array.shape, array.strides, array.dtype.itemsize)[0]:
        raise _invalid(f"the {role} is not contiguous; only copies between regions take strided views")
    return array


def finish_pending_work(arrays: list[Array]) -> None:
    """Waits for the framework's current stream, which may still be writing or reading them."""
    for device in {array.device for array in arrays} - {HOST}:
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        if torch and torch.cuda.is_initialized():
            torch.cuda.current_stream(device).synchronize()
        if cupy:
            cupy.cuda.get_current_stream(device).synchronize()


def integers(values: Any, role: str) -> Any:
    """A flat uint64 array on the host, without a Python loop, and without a copy of an int64 one."""
    if hasattr(values, "is_cuda"):
        values = values.cpu()
    elif hasattr(values, "__cuda_array_interface__"):
        values = values.get()
    array = numpy.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise _invalid(f"the {role} must be a flat array of integers, not {array.dtype} of shape {array.shape}")
    return numpy.ascontiguousarray(array, numpy.int64).view(numpy.uint64)
