"""The package's GPU paths on the CUDA double, whose device pointers fault if the CPU touches them."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_uint64, c_void_p
from types import SimpleNamespace

import numpy as np
import pytest

import gpurdma
from gpurdma._arrays import _capsule_name, _capsule_pointer

DLPACK_CUDA = 2


class OnGpu:
    """NumPy works out the views and their DLPack capsules, and never reads the memory."""

    def __init__(self, ghost):
        self.ghost, self.address = ghost, c_uint64(ghost.__array_interface__["data"][0])

    def __getitem__(self, key):
        return OnGpu(self.ghost[key])

    def __dlpack_device__(self):
        return DLPACK_CUDA, 0

    def __dlpack__(self, stream):
        capsule = self.ghost.__dlpack__()
        ctypes.c_int32.from_address(_capsule_pointer(capsule, _capsule_name(capsule)) + 8).value = DLPACK_CUDA
        return capsule


class Gpu:
    def __init__(self, cuda):
        self.cuda, self.context = cuda, c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(self.context), 0)

    def call(self, name, *arguments):
        if self.context:
            assert self.cuda.cuCtxSetCurrent(self.context) == 0
        assert getattr(self.cuda, name)(*arguments) == 0, name

    def array(self, values):
        address = c_uint64()
        self.call("cuMemAlloc_v2", byref(address), c_size_t(values.nbytes))
        self.call("cuMemcpyHtoD_v2", address, c_void_p(values.ctypes.data), c_size_t(values.nbytes))
        self.call("cuCtxSynchronize")
        interface = {**values.__array_interface__, "data": (address.value, False)}
        return OnGpu(np.asarray(SimpleNamespace(__array_interface__=interface)))

    def read(self, array):
        values = np.empty(array.ghost.shape, array.ghost.dtype)
        self.call("cuMemcpyDtoH_v2", c_void_p(values.ctypes.data), array.address, c_size_t(values.nbytes))
        return values


@pytest.fixture(scope="module")
def gpu(cuda):
    return Gpu(cuda)


def counting():
    return np.arange(64 * 32, dtype=np.int32).reshape(64, 32)


def test_a_slice_of_device_memory_goes_through_dlpack(gpu, near, far):
    there = far.alloc((64, 2), "int32")
    dst, source, back = near.attach(there.share()), gpu.array(counting()), gpu.array(0 * counting())
    assert "gpu" in dst.copy_from(source[:, 2:4]).wait().path
    assert (there.numpy() == counting()[:, 2:4]).all()

    region = near.register(back)
    assert region.info().device == 0 and "ipc" in region.info().ways
    region[np.array([5, 1]), 30:].copy_from(dst[:2]).wait()
    assert gpu.read(back)[[5, 1], 30:].tolist() == [[2, 3], [34, 35]] and gpu.read(back).sum() == 74


def test_an_allocation_offers_the_cuda_array_interface(gpu, near):
    region = near.alloc((64, 32), "int32", "cuda:0")
    region.copy_from(counting()).wait()
    interface, values = region._exported.__cuda_array_interface__, np.empty_like(counting())
    gpu.call(
        "cuMemcpyDtoH_v2", c_void_p(values.ctypes.data), c_uint64(interface["data"][0]), c_size_t(*interface["shape"])
    )
    assert (values == counting()).all()
    with pytest.raises(gpurdma.ArgumentError, match="on a GPU"):
        region.numpy()


@pytest.mark.parametrize("attribute", ["cuda_stream", "ptr"])
def test_a_copy_keeps_its_place_in_a_stream(gpu, near, far, attribute):
    handle, source, size = c_void_p(), gpu.array(counting()), c_size_t(counting().nbytes)
    gpu.call("cuStreamCreate", byref(handle), 1)
    stream = SimpleNamespace(**{attribute: handle.value})
    there, word = far.alloc((64, 32), "int32"), near.alloc(1, "uint64")
    dst = near.attach(there.share())
    near.register(source)

    held = word.wait_signal(0, 1, stream=stream)
    gpu.call("cuMemsetD8Async", source.address, 1, size, handle)
    request = dst.copy_from(source, stream=stream)
    gpu.call("cuMemsetD8Async", source.address, 2, size, handle)
    assert not request.done()
    word.fetch_add(0, 1).wait()
    gpu.call("cuStreamSynchronize", handle)
    held.wait(), request.wait()
    assert (there.numpy() == 0x01010101).all() and (gpu.read(source) == 0x02020202).all()


def test_messages_and_collectives_take_device_memory(gpu, daemons):
    def rank(number, array):
        with daemons[0].client() as client, gpurdma.Group.join(client, "gpus", number, 2, join_timeout=60) as group:
            group.allreduce(array).wait()
            (group.recv(array[0], 0) if number else group.send(1, array[1])).wait()

    arrays = [gpu.array(counting()), gpu.array(2 * counting())]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(rank, range(2), arrays))
    assert (gpu.read(arrays[0]) == 3 * counting()).all()
    assert (gpu.read(arrays[1])[0] == 3 * counting()[1]).all()
