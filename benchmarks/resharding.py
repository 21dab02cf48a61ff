"""What a reshard costs besides its copies: planning, memory and, on Dask workers, transport.

`python -m benchmarks.resharding` prints the figures.
"""

import functools
import gc
import logging
import math
import sys
import time

import numpy as np

import xlarray as xl
from xlarray.engine.buffers import without_pool

from . import measure
from .labels import label, over_peer

WORKERS = 4
SIDE = 16384  # of an f32 matrix of 1 GiB


def numbered(slices):
    rows, columns = (np.arange(part.start, part.stop, dtype=np.float32) for part in slices)
    return np.add.outer(rows, columns / 2)


def rows_and_columns(client):
    mesh = xl.Mesh(client.devices, {"x": len(client.devices)})
    return xl.NamedSharding(mesh, ["x"]), xl.NamedSharding(mesh, [None, "x"])


class Planning:
    params = ([256, 4096],)
    param_names = ("devices",)

    def track_grid_to_grid(self, count):
        devices, side = xl.Client(count).devices, math.isqrt(count)
        square = xl.Mesh(devices, {"x": side, "y": side})
        wide = xl.Mesh(devices, {"x": side // 2, "y": side * 2})
        start = time.perf_counter()
        shardings = (xl.NamedSharding(mesh, ["x", "y"]) for mesh in (square, wide))
        assert xl.plan_reshard("bf16[100000,70000]", *shardings).bytes_crossing
        return time.perf_counter() - start

    label(track_grid_to_grid, "Plan a reshard between two meshes")


class ManyDevices:
    def track_overlap(self):
        """Rows to columns on 256 devices, where each overlap is one element."""
        with xl.Client(256) as client:
            rows, columns = rows_and_columns(client)
            xl.device_put(np.ones((256, 256), "f4"), columns).reshard(rows).block_until_ready()
            array = xl.device_put(np.ones((256, 256), "f4"), rows)
            start = time.process_time()
            array.reshard(columns).block_until_ready()
            return (time.process_time() - start) / 256**2

    def track_totals(self):
        shardings = rows_and_columns(xl.Client(4096))
        start = time.process_time()
        assert xl.plan_reshard("f32[4096,4096]", *shardings).bytes_crossing
        return time.process_time() - start

    label(track_overlap, "Reshard on 256 devices: CPU time per overlap")
    label(track_totals, "Plan a reshard on 4,096 devices: CPU time")


class Memory:
    def setup(self):
        if sys.platform != "linux":
            raise NotImplementedError

    def track_growth_over_result(self):
        """1.0 means that the peak is the source and the result, and nothing else."""
        with xl.Client(8) as client, without_pool():
            rows, columns = rows_and_columns(client)
            array = xl.Array.from_callback("f32[8192,8192]", rows, numbered)
            array.reshard(columns).block_until_ready().delete()
            growth = measure.peak_growth(lambda: array.reshard(columns).block_until_ready())
        return growth / array.shape.byte_size

    label(track_growth_over_result, "Reshard: peak memory", "bytes of growth / bytes of the result")


def on_workers():
    import cloudpickle
    from distributed import Client, LocalCluster, wait

    # Under asv, workers cannot import this module.
    cloudpickle.register_pickle_by_value(sys.modules[__name__])

    def bytes_sent():
        return sum(dask.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())

    def ours():
        return array.reshard(columns).block_until_ready()

    def rechunk(method):
        return wait(chunks.rechunk((SIDE, SIDE // WORKERS), method=method).persist())

    def timed(call):
        """Dask would reuse a result that it has not yet forgotten."""
        while len(cluster.scheduler.tasks) > kept:
            gc.collect()
            time.sleep(0.1)
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": True}
    with (
        LocalCluster(
            n_workers=WORKERS, threads_per_worker=1, silence_logs=logging.FATAL, **options
        ) as cluster,
        Client(cluster) as dask,
        xl.Client.from_dask(dask, timeout=60) as client,
    ):
        rows, columns = rows_and_columns(client)
        array = xl.Array.from_callback(f"f32[{SIDE},{SIDE}]", rows, numbered).block_until_ready()
        chunks = array.to_dask().persist()
        wait(chunks)
        kept, before = len(cluster.scheduler.tasks), bytes_sent()
        growth = measure.peak_growth(ours)
        sent = (bytes_sent() - before) / xl.plan_reshard(array.shape, rows, columns).bytes_crossing
        calls = {"ours": ours} | {way: functools.partial(rechunk, way) for way in ("tasks", "p2p")}
        rounds = [{name: timed(call) for name, call in calls.items()} for _ in range(4)]
    seconds = {name: min(one[name] for one in rounds) for name in calls}
    return seconds | {"caller's growth": growth, "sent over planned": sent}


class Dask:
    """1 GiB from rows to columns on local workers, beside the faster method of `rechunk`."""

    timeout = 900

    def setup_cache(self):
        return on_workers() if sys.platform == "linux" else None

    def setup(self, figures):
        if figures is None:
            raise NotImplementedError

    def track_over_rechunk(self, figures):
        return figures["ours"] / min(figures["tasks"], figures["p2p"])

    def track_caller_growth(self, figures):
        return figures["caller's growth"]

    def track_sent_over_planned(self, figures):
        return figures["sent over planned"]

    label(track_over_rechunk, "Reshard on Dask, beside rechunk", over_peer("Dask's rechunk"))
    label(track_caller_growth, "Reshard on Dask: the caller's memory", "bytes")
    label(track_sent_over_planned, "Reshard on Dask: traffic", "bytes sent / bytes planned")


if __name__ == "__main__":
    print(f"planning for 4,096 devices: {Planning().track_grid_to_grid(4096):.2f} s")
    print(f"totals of rows to columns on 4,096 devices: {ManyDevices().track_totals():.2f} s")
    print(f"an overlap on 256 devices: {ManyDevices().track_overlap() * 1e6:.1f} us")
    print(f"growth over the result's size: {Memory().track_growth_over_result():.3f}")
    for name, figure in on_workers().items():
        print(f"on Dask, {name}: {figure:,.3f}")
