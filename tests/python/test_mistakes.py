import gc
import os
import pickle
import threading
import weakref

import numpy as np
import pytest
import torch

import gpurdma


def frozen(array):
    array.flags.writeable = False
    return array


def test_each_mistake_says_which_it_is(near, far):
    region = near.alloc((2, 3), "float32")
    readable = near.attach(far.alloc((2, 3), "float32").share("r"))
    six = np.zeros((2, 3), np.float32)
    mistakes = [
        (gpurdma.AccessError, "destination is read-only", lambda: region.copy_to(frozen(six.copy()))),
        (gpurdma.AccessError, "destination is read-only", lambda: region.copy_to(bytes(24))),
        (gpurdma.AccessError, "destination is read-only", lambda: readable.copy_from(six)),
        (
            gpurdma.AccessError,
            "destination is read-only",
            lambda: near.register(frozen(six.copy()))[0].copy_from(six[0]),
        ),
        (gpurdma.AccessError, "read-only", lambda: near.register(frozen(six.copy()))[[1]].copy_from(six[:1])),
        (gpurdma.AccessError, "read-only", lambda: near.register(frozen(six.copy())).fetch_add(0, 1)),
        (gpurdma.AccessError, "access 'r'", lambda: near.register(bytes(8)).share()),
        (gpurdma.ArgumentError, r"shapes differ.*\(2, 3\).*\(3, 2\)", lambda: region.copy_from(six.T)),
        (gpurdma.ArgumentError, "types differ.*float32.*int32", lambda: region.copy_from(six.astype(np.int32))),
        (gpurdma.ArgumentError, "sizes differ.*24.*23", lambda: region.copy_from(bytes(23))),
        (gpurdma.ArgumentError, "negative stride", lambda: region.copy_from(six[::-1])),
        (gpurdma.ArgumentError, "share memory", lambda: region.copy_to(torch.zeros(3).expand(2, 3))),
        (gpurdma.ArgumentError, "not plain bytes", lambda: region.copy_from(six.astype(object))),
        (gpurdma.ArgumentError, "meta", lambda: region.copy_from(torch.zeros(2, 3, device="meta"))),
        (gpurdma.ArgumentError, "overlap", lambda: region.copy_from(region)),
        (gpurdma.ArgumentError, "another client", lambda: region.copy_from(far.alloc((2, 3), "float32"))),
        (gpurdma.ArgumentError, "leave the region", lambda: region.view(7, "float32")),
        (gpurdma.ArgumentError, "no priority", lambda: region.copy_from(six, priority="high")),
        (gpurdma.ArgumentError, "lease is -1", lambda: region.copy_from(six, lease=-1)),
        (gpurdma.ArgumentError, "array of integers", lambda: region[np.array([0.5])]),
        (gpurdma.ArgumentError, "damaged", lambda: near.attach("gpurdma1.nonsense")),
        (gpurdma.ArgumentError, "no device", lambda: near.alloc(1, device="tpu")),
        (IndexError, "index 2 ", lambda: region[[0, 2]]),
        (IndexError, "index -1 ", lambda: region[np.array([-1])]),
        (TypeError, "no option 'prority'", lambda: region.copy_from(six, prority="bulk")),
        (TypeError, "list is no array", lambda: region.copy_from([1.0])),
        (TypeError, "Endpoint is no region", lambda: near.share_set([near.endpoint()], "r")),
        (TypeError, "Endpoint is no region", lambda: region.wait_signal(0, 1, near.endpoint())),
        (TypeError, "View is no region", lambda: near.share_set([region[0]])),
        (TypeError, "Region is no client", lambda: gpurdma.Group(region, 0, 1)),
        (TypeError, "integer", lambda: region.fetch_add(0.5, 1)),
        (gpurdma.ArgumentError, "overlap", lambda: near.copy(six.ravel()[1:], six.ravel()[:-1])),
        (TypeError, "send a token", lambda: pickle.dumps(region)),
    ]
    for kind, words, mistake in mistakes:
        with pytest.raises(kind, match=words):
            mistake()
    region.copy_from(six + 1).wait()
    assert (region.numpy() == 1).all()


def test_what_is_closed_says_so(near):
    region, other, endpoint = near.alloc(4, "int32"), near.alloc(4, "int32"), near.endpoint()
    view, pages, prepared = region[1:], region[[0]], near.prepare([other], region)
    region.close()
    uses = [region.share, region.numpy, region.info, prepared.replay]
    for use in [*uses, lambda: view.copy_from(other[1:]), lambda: other[:1].copy_from(pages)]:
        with pytest.raises(gpurdma.ClosedError, match="the region is closed"):
            use()
    near.close()
    near.close()
    for use in [other.info, near.endpoint, near.poll, lambda: endpoint.send(endpoint.address, b"")]:
        with pytest.raises(gpurdma.ClosedError):
            use()


def test_a_tensor_whose_memory_has_gone_is_refused(near):
    tensor, other = torch.zeros(4), near.alloc(4, "float32")
    region = near.register(tensor)
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(1 << 20)
    tensor.share_memory_()
    with pytest.raises(gpurdma.ArgumentError, match="resized or moved"):
        region.copy_from(other)
    shrunk = torch.zeros(4)
    shrunk.untyped_storage().resize_(4)
    with pytest.raises(gpurdma.ArgumentError, match="shrunk"):
        other.copy_to(shrunk)


def test_a_tensor_outlives_its_region_and_client_but_not_its_token(daemons, far):
    with daemons[0].client() as client:
        region = client.alloc(1 << 20, "float32")
        tensor, attached = region.torch(), far.attach(region.share())
    del client, region
    gc.collect()
    tensor += 1
    with pytest.raises(gpurdma.GoneError):
        attached[:1].copy_from(torch.zeros(1)).wait()
    assert tensor.sum() == 1 << 20


def test_a_region_and_a_request_keep_their_arrays_alive(near):
    array, buffer = np.zeros(4), np.zeros(4)
    registered, received = weakref.ref(array), weakref.ref(buffer)
    region, request = near.register(array), near.endpoint().recv(buffer)
    del array, buffer
    assert registered() is not None and received() is not None
    region.close()
    request.cancel()
    with pytest.raises(gpurdma.CancelledError):
        request.wait()
    assert registered() is None and received() is None


def test_closing_ends_the_waits_of_other_threads(near):
    request, outcomes = near.endpoint().recv(bytearray(1)), []

    def wait():
        with pytest.raises(gpurdma.CancelledError):
            request.wait()
        outcomes.append(True)

    threads = [threading.Thread(target=wait) for _ in range(3)]
    for thread in threads:
        thread.start()
    near.close()
    for thread in threads:
        thread.join()
    assert len(outcomes) == 3


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_to_open_its_own_client(daemons, near):
    region = near.alloc(4, "int32")
    token, request, array = region.share(), near.endpoint().recv(bytearray(1)), region.numpy()
    if (child := os.fork()) == 0:
        try:
            for use in [region.share, region.numpy, near.endpoint, request.wait]:
                with pytest.raises(gpurdma.ForkedError, match="before a fork"):
                    use()
            near.close()
            gpurdma.Client(daemons[0].socket).attach(token).copy_from(np.int32([1, 2, 3, 4])).wait()
            assert array.tolist() == [1, 2, 3, 4]
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert region.numpy().tolist() == [1, 2, 3, 4]
