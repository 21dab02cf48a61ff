"""Programs for `test_ranks.py`: python save_on_ranks.py NAME WAYS [ARGUMENT ...]"""

import json
import os
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as distributed
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import xlarray as xl
from xlarray.checkpoint.state import ranks


def new_model(seed):
    torch.manual_seed(seed)
    nn = torch.nn
    model = nn.Sequential(nn.Embedding(11, 10), nn.Linear(10, 14), nn.Tanh(), nn.Linear(14, 10))
    model.append(nn.Linear(10, 11, bias=False))
    model[4].weight = model[0].weight
    return model


def train(rank, ways, first, last):
    """Train these steps, from the checkpoint of the first. Each step is saved in the background."""
    model = new_model(seed=int(first))
    for part in model[1], model[3], model:
        fully_shard(part, mesh=init_device_mesh("cpu", (ways,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)

    def state(step):
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    step, losses = 0, []
    if int(first):
        found = xl.restore(f"../2-0/{first}/", state(0))
        options = {"model_state_dict": found["model"], "optim_state_dict": found["optimizer"]}
        set_state_dict(model, optimizer, **options)
        step = found["step"]
    while step < int(last):
        tokens = torch.randint(11, (24,), generator=torch.Generator().manual_seed(step))[rank::ways]
        loss = torch.nn.functional.cross_entropy(model(tokens), (3 * tokens + 1) % 11)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        distributed.all_reduce(loss := loss.detach())
        losses.append(loss.item() / ways)
        step += 1
        saving = xl.save_async(f"{step}/", state(step))
    saving.result()
    if rank == 0:
        Path("losses.json").write_text(json.dumps(losses))


def meshes(rank, ways):
    """Every placement, and FSDP over tensor parallelism, which strides its shards."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    choices = Shard(0), Shard(1), Replicate()
    pairs = [(a, b) for a in choices for b in choices]
    wholes = [torch.arange(35.0).reshape(5, 7), torch.arange(3.0)[None], torch.zeros(0, 2)]

    def tree(factor, pairs):
        model = new_model(seed=factor)
        parallelize_module(model, mesh["tp"], {"1": ColwiseParallel(), "3": RowwiseParallel()})
        fully_shard(model, mesh=mesh["dp"])
        placed = [distribute_tensor(x * factor, mesh, pair) for x in wholes for pair in pairs]
        placed.append(distribute_tensor(wholes[0] * factor, mesh["tp"], [Shard(1)]))
        own = {rank: torch.full((2,), rank * factor)}
        return {"model": model.state_dict(), "placed": placed, "own": own, "all": torch.ones(9)}

    expected = {f"model.{name}": x for name, x in new_model(seed=1).state_dict().items()}
    expected |= {f"placed.{n}": x for n, x in enumerate([*(x for x in wholes for _ in pairs)])}
    xl.save("state/", tree(0, pairs))
    xl.save("state/", tree(1, pairs))
    stored = xl.open("state")
    assert all(stored[name] == xl.lazy(x) for name, x in expected.items())
    assert [one.tolist() for one in xl.restore("state", {"own": {}})["own"].values()] == [
        [n, n] for n in range(ways)
    ]
    files = [xl.open(path) for path in Path("state").iterdir()]
    for name, whole in stored.items():  # replicas are stored once
        assert sum(file[name].shape.element_count for file in files) == whole.shape.element_count

    found = xl.restore("state", tree(0, pairs[::-1]))
    for name, x in found["model"].items():
        assert torch.equal(x.full_tensor(), expected[f"model.{name}"])
    for n, x in enumerate(found["placed"][:-1]):
        assert torch.equal(x.full_tensor(), expected[f"placed.{n}"])
    assert found["own"][rank].tolist() == [rank, rank]

    half = mesh["tp"].get_group()
    xl.save(f"half{rank // 2}/", [found["placed"][-1]], group=half)
    assert torch.equal(xl.restore(f"half{rank // 2}")[0], wholes[0])


def refusals(rank, ways):
    """Every rank learns of a failure at once, and the last checkpoint stays."""
    mesh = init_device_mesh("cpu", (ways,))
    w = distribute_tensor(torch.ones(4), mesh, [Shard(0)])
    xl.save("state/", {"w": w, "step": 1})
    for wrong, message in [
        ({"step": rank}, "'step' is not the same on all ranks"),
        ({"random": torch.tensor(rank)}, "'random' is not the same on all ranks"),
        ({"mine": w} if rank else {}, r"'mine': no rank that saves it holds \[0:2\]"),
        ({"f": print} if rank else {}, "'f': expected an array"),
        ({"f": print} if not rank else {}, "'f': expected an array"),
        ({"sum": DTensor.from_local(torch.ones(2), mesh, [Partial()])}, "placed as 'Partial'"),
    ]:
        with pytest.raises(xl.Error, match=message):
            xl.save_async("state/", {"w": w * 2} | wrong, timeout=600).result()
    with pytest.raises(xl.Error, match="give a folder: 'state/'"):
        xl.save("state.safetensors", {"w": w})
    distributed.barrier()
    assert xl.restore("state")["w"].tolist() == [1] * 4
    assert not list(Path().glob(".xlarray*"))

    if rank == 0:  # the other skips this save, and must not join it with a later step
        with pytest.raises(xl.Error, match="rank 1 did not join"):
            xl.save_async("state/", {"w": w * 2}, timeout=1)
    distributed.barrier()
    xl.save("state/", {"w": w * 3})
    assert xl.restore("state")["w"].tolist() == [3] * 4

    if rank:  # it is slow, but not silent
        fill = ranks.fill
        ranks.fill = lambda *arguments: (time.sleep(5), fill(*arguments))
    xl.save("state/", {"w": w, "step": 2}, timeout=3)
    assert xl.restore("state")["step"] == 2


def death(rank, ways, victim, moment):
    w = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (ways,)), [Shard(0)])
    xl.save("state/", {"w": w})
    if rank == int(victim):
        if moment == "before":
            os._exit(0)
        setattr(ranks, moment, lambda *_: os._exit(0))
    with pytest.raises(xl.Error, match=f"was not saved, since rank {victim}"):
        xl.save_async("state/", {"w": w * 2}, timeout=1).result()
    assert xl.restore("state")["w"].tolist() == [1] * 4
    Path("survived").touch()
    os._exit(0)


def work(rank, name, ways, arguments):
    distributed.init_process_group("gloo", f"file://{Path.cwd()}/meet", rank=rank, world_size=ways)
    globals()[name](rank, ways, *arguments)
    distributed.destroy_process_group()


if __name__ == "__main__":
    name, ways, *arguments = sys.argv[1:]
    torch.set_num_threads(1)
    given = name, int(ways), arguments
    torch.multiprocessing.start_processes(work, given, nprocs=int(ways), start_method="fork")
