import contextlib
import gc
import threading

import pytest

import xlarray as xl

from clusters import local_cluster


@pytest.fixture(scope="package")
def dask():
    with local_cluster(4) as dask:
        yield dask


@pytest.fixture(params=["threads", pytest.param("dask", marks=pytest.mark.slow)])
def open_client(request):
    """Makes clients of four devices, and checks at the end that no memory is left in use."""
    with contextlib.ExitStack() as stack:
        clients = []

        def open_client(**options):
            if request.param == "dask":
                clients.append(xl.Client.from_dask(request.getfixturevalue("dask"), **options))
            else:
                clients.append(xl.Client(4, **options))
            return stack.enter_context(clients[-1])

        yield open_client
    gc.collect()
    memories = [m for client in clients for device in client.devices for m in device.memories]
    assert not any(memory.bytes_in_use for memory in memories)


@pytest.fixture
def client(open_client):
    return open_client()


@pytest.fixture
def on(client):
    mesh = xl.Mesh(client.devices, {"x": 2, "y": 2})
    return lambda *spec, **options: xl.NamedSharding(mesh, spec, **options)


@pytest.fixture
def one_thread():
    xl.set_num_threads(1)
    yield
    xl.set_num_threads(None)


@pytest.fixture
def busy(one_thread):
    """`with busy(client):` keeps the one thread of its pool from doing anything else."""

    @contextlib.contextmanager
    def hold(client):
        entered, leave = threading.Event(), threading.Event()

        def wait():
            entered.set()
            leave.wait(60)

        client._scheduler.working.submit(wait)
        assert entered.wait(60)
        try:
            yield
        finally:
            leave.set()

    return hold
