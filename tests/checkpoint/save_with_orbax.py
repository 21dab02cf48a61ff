"""Orbax saves a tree from four devices in several ways."""

import os

import jax
import numpy as np
import orbax.checkpoint as ocp

jax.config.update("jax_num_cpu_devices", 4)
mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
x = np.arange(-24, 24, dtype="f").reshape(8, 6)


def put(value, *spec):
    return jax.device_put(value, jax.NamedSharding(mesh, jax.P(*spec)))


layers = [{"w": put(x, "a", "b")}, {"w": put(x.astype("bfloat16"), None, "b")}]
tree = {"params": {"layers": layers, "a/b": put((x / 4).astype("int4"))}, "step": 3, "none": None}
# A database keeps small values in its index, and others in files of their own.
tree["large"] = np.sqrt(np.arange(5000.0))
tree |= {"zeros": np.zeros(5), "fp8": put(x.astype("float8_e4m3fn"))}
for name, options in {
    "ocdbt": {},
    "zarr3": {"use_zarr3": True},
    "plain": {"use_ocdbt": False},
}.items():
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(
        os.path.abspath(name), tree | {"s": "text", "later": ocp.PLACEHOLDER, "empty": {}}
    )
with ocp.CheckpointManager(os.path.abspath("one")) as manager:
    manager.save(5, args=ocp.args.StandardSave(tree))
with ocp.CheckpointManager(os.path.abspath("several")) as manager:
    item = ocp.args.StandardSave({"w": x})
    manager.save(5, args=ocp.args.Composite(state=item, ema=item, notes=ocp.args.JsonSave({})))
with ocp.CheckpointManager(os.path.abspath("keyed")) as manager:
    key = ocp.args.JaxRandomKeySave(jax.random.key(7))
    manager.save(5, args=ocp.args.Composite(state=item, rng=key))
