import array
import pickle
import random

import numpy as np
import pytest
import torch

import gpurdma


def remote(near, far, shape, dtype):
    """An array on the far node, and the near client's way to it."""
    region = far.alloc(shape, dtype)
    return region.numpy(), near.attach(pickle.loads(pickle.dumps(region.share())))


def counting(*shape, dtype=np.int32):
    return np.arange(np.prod(shape), dtype=dtype).reshape(shape)


class OnlyDLPack:
    def __init__(self, inner, versioned):
        self.inner, self.versioned = inner, versioned

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()

    def __dlpack__(self, **options):
        if options and not self.versioned:
            raise TypeError("an older producer")
        return self.inner.__dlpack__(**options)


@pytest.mark.parametrize(
    "wrap", [np.asarray, torch.from_numpy, memoryview, lambda a: OnlyDLPack(a, True), lambda a: OnlyDLPack(a, False)]
)
def test_a_strided_view_of_any_array_is_one_copy(near, far, wrap):
    there, dst = remote(near, far, (5, 2, 3), "int32")
    source = counting(5, 6, 3)
    result = dst.copy_from(wrap(source[:, 2:4])).wait()
    assert (there == source[:, 2:4]).all()
    assert result.nbytes == there.nbytes and "tcp" in result.path

    back = np.zeros_like(source)
    dst.copy_to(wrap(back[:, 1::3])).wait()
    assert (back[:, 1::3] == there).all() and back.sum() == there.sum()


def test_views_index_as_numpy_does(near, far):
    chance = random.Random(7)
    there, whole = remote(near, far, (4, 5, 6, 3), "int32")
    there[:] = counting(4, 5, 6, 3)
    for _ in range(150):
        keys = [
            chance.choice([chance.randrange(-n, n), slice(chance.randrange(-n, n), n, chance.randrange(1, 4))])
            for n in there.shape[: chance.randrange(4)]
        ]
        if chance.random() < 0.3:
            keys += [..., chance.randrange(3)]
        if keys and isinstance(keys[0], slice) and all(isinstance(key, slice) for key in keys):
            keys[0] = chance.choice([keys[0], np.array([3, 0, 2])])
        wanted = np.array(there[tuple(keys)])
        got = np.full_like(wanted, -1)
        whole[tuple(keys)].copy_to(got).wait()
        assert (got == wanted).all(), keys


def test_a_permuted_view_transposes(near, far):
    there, dst = remote(near, far, (3, 4), "int32")
    dst.permute(1, 0).copy_from(counting(4, 3)).wait()
    assert (there == counting(4, 3).T).all()


def test_pages_of_every_layer_move_by_index_arrays(near, far):
    theirs = [far.alloc((8, 4, 16), torch.bfloat16) for _ in range(3)]
    for layer in theirs:
        layer.torch().normal_()
    ours = [torch.zeros(6, 2, 16, dtype=torch.bfloat16) for _ in range(3)]
    heads = [layer[:, 2:4] for layer in near.attach_set(far.share_set(theirs, "r"))]
    gpurdma.Pages(near.register_batch(ours), torch.tensor([5, 1])).copy_from(gpurdma.Pages(heads, [2, 7])).wait()
    for mine, layer in zip(ours, theirs):
        assert torch.equal(mine[[5, 1]], layer.torch()[[2, 7], 2:4]) and not mine[[0, 2, 3, 4]].any()


def test_pieces_and_fields(near, far):
    there, dst = remote(near, far, 12, "int32")
    a, b = near.register_batch([counting(4), counting(2, 4) + 10])
    dst.copy_from(gpurdma.Pieces([b[1], a, b[0]])).wait()
    assert there.tolist() == [14, 15, 16, 17, 0, 1, 2, 3, 10, 11, 12, 13]
    gpurdma.Pieces.of(dst, np.array([40, 0]), np.array([8, 8])).copy_from(a).wait()
    assert there[[10, 11, 0, 1]].tolist() == [0, 1, 2, 3]
    dst[:8].copy_from(gpurdma.Fields([b[0], b[1]])).wait()
    assert there[:8].tolist() == [10, 14, 11, 15, 12, 16, 13, 17]


def test_an_array_inside_a_region_uses_that_region(near, far):
    there, dst = remote(near, far, (4, 2), "float32")
    tensor = near.alloc((4, 8), "float32").torch()
    tensor += 3
    assert dst.copy_from(tensor[:, 2:4]).wait().path == ("tcp",)
    assert (there == 3).all()
    assert "staged" in dst.copy_from(torch.ones(4, 2, requires_grad=True)).wait().path
    assert "tcp" in near.explain(dst, tensor[:, 2:4])
    assert near.plan(dst, tensor[:, 2:4])["bytes"] == 32


def test_plain_bytes_files_and_names(near, far, tmp_path):
    target = far.alloc(2, "uint32")
    far.publish("pool", target.share())
    dst = near.attach(near.lookup_token(f"{far.node_address}/pool", timeout=30))
    assert dst.dtype is None and dst.shape == (8,) and dst.info().remote
    dst.view(2, "uint32").copy_from(array.array("I", [7, 9])).wait()
    with open(tmp_path / "saved", "w+b") as file:
        near.register_file(file, size=8).copy_from(dst, durable=True).wait()
    assert (tmp_path / "saved").read_bytes() == target.numpy().tobytes() == np.uint32([7, 9]).tobytes()
    with pytest.raises(gpurdma.NotFoundError, match="nothing"):
        near.lookup_token(f"{far.node_address}/nothing", timeout=0)


def test_signals_atomics_and_leases(near, far):
    words = far.alloc(2, "uint64")
    theirs = near.attach(words.share())
    there, dst = remote(near, far, 4, "int32")
    arrival = words.wait_signal(8, 5)
    dst.copy_from(counting(4), signal=gpurdma.Signal(theirs, 8, 5), priority="urgent")
    assert arrival.wait(30).data == 5 and there.tolist() == [0, 1, 2, 3]
    assert theirs.fetch_add(8, -2).wait().data == 5
    assert theirs.compare_swap(0, 0, 11).wait().data == 0
    assert words.numpy().tolist() == [11, 3]

    lease = far.open_lease()
    dst.copy_from(counting(4) + 1, lease=lease).wait()
    far.close_lease(lease).wait()
    with pytest.raises(gpurdma.GoneError, match="lease"):
        dst.copy_from(counting(4) + 2, lease=lease).wait()
    assert there.tolist() == [1, 2, 3, 4]


def test_a_prepared_fan_out_is_replayed(near, far):
    arrays, targets = zip(*[remote(near, far, 1000, "int32") for _ in range(3)])
    source = counting(1000)
    with near.prepare(targets, source) as prepared:
        for _ in range(3):
            source += 1
            for request in prepared.replay():
                request.wait()
            assert all((there == source).all() for there in arrays)
    for request in near.fan_out(targets, source * 2):
        request.wait()
    assert all((there == source * 2).all() for there in arrays)


def test_requests_that_nobody_waits_for_use_nothing_up(near):
    counter = near.alloc(1, "uint64")
    for _ in range(10_000):
        counter.fetch_add(0, 1)
    counter.wait_signal(0, 10_000).wait(60)
    assert counter.numpy()[0] == 10_000
