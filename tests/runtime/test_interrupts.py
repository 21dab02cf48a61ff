"""Ctrl-C at every line, call and return of the caller's thread, in turn."""

import collections
import copy
import gc
import inspect
import linecache
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xlarray as xl

pytestmark = pytest.mark.slow

X = np.arange(128 * 128, dtype=np.float32).reshape(128, 128)  # its shards are pooled
SHARD = X.nbytes // 2
DONATE = {"semantics": xl.CopySemantics.DONATE_INPUT}


class Scene:
    """A client with room for three arrays, and one array, which may be held back."""

    def __init__(self, is_pending):
        self.client = xl.Client(2, capacity=3 * SHARD)
        mesh = xl.Mesh(self.client.devices, {"x": 2})
        self.rows, self.columns = (xl.NamedSharding(mesh, spec) for spec in (["x"], [None, "x"]))
        self.gate = gate = threading.Event()
        if is_pending:
            fill = lambda slices: gate.wait(60) and X[slices]  # noqa: E731
            self.array = xl.Array.from_callback("f32[128,128]", self.rows, fill)
        else:
            self.array = xl.device_put(X, self.rows)

    def in_use(self):
        return [device.memory().bytes_in_use for device in self.client.devices]


def wait_briefly(scene):
    with pytest.raises(TimeoutError):
        scene.array.ready.result(0)


def wait_for_room(scene):
    for _ in range(3):
        scene.array.reshard(scene.columns)


# With whether the array is pending.
CALLS = {
    "put and drop": (False, lambda s: xl.device_put(X, s.columns).is_deleted),
    "borrow": (False, lambda s: xl.device_put(X, s.rows, borrow=True)),
    "reshard and read": (False, lambda s: np.asarray(s.array.reshard(s.columns))),
    "reshard later": (True, lambda s: s.array.reshard(s.columns, **DONATE)),
    "disassemble": (True, lambda s: s.array.disassemble()),
    "copy to the host": (True, lambda s: s.array.copy_to_host().add_done_callback(id)),
    "wait": (True, wait_briefly),
    "wait for room": (False, wait_for_room),
    "hash": (False, lambda s: s.array.hash()),
    "copy and delete": (False, lambda s: (copy.copy(s.array), s.array.delete())),
    "close": (False, lambda s: (s.array.reshard(s.columns), s.client.close())),
}


def traced(call, scene, stop=None):
    """The points that the call passes. At `stop` it is interrupted."""
    visits = collections.Counter()

    def trace(frame, event, _):
        code, line = frame.f_code, frame.f_lineno
        # Python takes no signal as it leaves a `with` or an `except`, or closes a generator.
        if event == "line":
            text = linecache.getline(code.co_filename, line).lstrip()
            is_open = not text.startswith("with ") and sys.exception() is None
        else:
            is_open = event != "exception" and not code.co_flags & inspect.CO_GENERATOR
        if is_open and "pytest" not in code.co_filename:
            visits[place := (code.co_filename, line, event)] += 1
            if (place, visits[place]) == stop:
                visits.clear()
                raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call(scene)
    finally:
        is_lost = sys.gettrace() is None and sys.exc_info()[0] is not KeyboardInterrupt
        sys.settrace(None)
        assert not is_lost, stop
    return [(place, visit) for place, count in visits.items() for visit in {1, min(count, 2)}]


def check_works(scene, may_be_closed):
    scene.gate.set()
    kept = [] if scene.array.is_deleted else [scene.array]
    if not may_be_closed:
        for _ in range(3 - len(kept)):  # up to the capacity
            kept.append(xl.device_put(X, scene.rows))
        kept.pop()
        kept.append(kept[0].reshard(scene.columns))
    assert all(np.array_equal(array, X) for array in kept)
    scene.client.close()
    assert scene.in_use() == [len(kept) * SHARD] * 2
    for array in kept:
        array.delete()
    assert scene.in_use() == [0, 0]


def sweep(name):
    is_pending, call = CALLS[name]
    for _ in range(2):  # the first fills the caches
        points = traced(call, scene := Scene(is_pending))
        check_works(scene, name == "close")
    interrupts = 0
    for point in points:
        gc.collect(0)
        scene = Scene(is_pending)
        try:
            traced(call, scene, point)
        except KeyboardInterrupt:
            interrupts += 1
        gc.collect(0)  # a traceback's frames may refer to each other
        try:
            check_works(scene, name == "close")
        except BaseException as error:
            error.add_note(f"after an interrupt at {point}")
            raise
    assert interrupts > len(points) / 2  # other threads decide whether some points are passed


@pytest.mark.parametrize("name", CALLS)
def test_the_interrupt_arrives_and_the_client_works_and_closes(name):
    gc.disable()  # so that no other object's finalizer is interrupted
    thread = ThreadPoolExecutor(1)
    try:
        thread.submit(sweep, name).result(300)
    finally:
        thread.shutdown(wait=False)
        gc.enable()
