"""One of two ranks that compare torch before `import gradhooks` with torch after all its users are gone."""

import gc
import sys
from types import FunctionType

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint.state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

DESCRIPTORS = "_compiled_call_impl", "wait", "__call__"


def snapshot():
    """The functions of torch's modules and classes, the functions inside those, and the tables of hooks."""
    found = {
        ("gc", "callbacks"): list(gc.callbacks),
        ("dynamo", "callbacks"): list(torch._dynamo.callback_handler.start_callbacks),
        ("aten", "kernel"): torch._C._dispatch_dump("aten::_has_compatible_shallow_copy_type"),
    }
    spaces = {name: vars(each) for name, each in list(sys.modules.items()) if name.split(".")[0] == "torch"}
    classes = [each for space in spaces.values() for each in space.values() if issubclass(type(each), type)]
    spaces |= {type.__repr__(each): vars(each) for each in classes}
    for where, space in spaces.items():
        for name, value in list(space.items()):
            if type(value) is FunctionType:
                cells = [cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)]
                found[where, name] = [value, value.__code__, *(c for c in cells if type(c) is FunctionType)]
            elif name.startswith(("_global_", "_foreach_supported")) and isinstance(value, dict | list):
                found[where, name] = list(value)
            elif name in DESCRIPTORS:
                found[where, name] = value
    return found


def differences():
    gc.collect()
    now = snapshot()
    is_new = {key for key in now if key not in before and key[1] == "_compiled_call_impl"}
    return sorted(is_new | {key for key in now if key in before and now[key] != before[key]})


def train(wrap):
    model = wrap(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)))
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu")
    for _ in range(3):
        loss = model(torch.ones(2, 4)).sum()
        scaler.scale(model.weighted(loss, 2) if hasattr(model, "weighted") else loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    optimizer.load_state_dict(optimizer.state_dict())


def train_stock():
    train(DistributedDataParallel)
    fully_shard(torch.nn.Linear(4, 4))(torch.ones(4)).sum().backward()


def main():
    import gradhooks
    from gradhooks._torch import patches

    with gradhooks.watch():
        train_stock()
        assert len(differences()) > 20
    assert differences() == [] == patches.installed(), differences()

    config = {"optimizer": {"shard": True, "overlap": True}, "reduce_dtype": "float32"}
    train(lambda net: gradhooks.DataParallel(net, config=config))
    train(gradhooks.DataParallel)
    # The last weight check covers deleted wrappers too, and raises from this function.
    assert {name for _, name in differences()} == {"destroy_process_group"}, differences()
    dist.destroy_process_group()
    assert differences() == [] == patches.installed(), (differences(), patches.installed())


if __name__ == "__main__":
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
    train_stock()  # torch patches a few things of its own at first use
    before = snapshot()
    main()
