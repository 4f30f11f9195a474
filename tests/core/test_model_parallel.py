"""Tensor and expert parallelism under the wrapper, against one process that holds the whole model."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import gradhooks


class Block(nn.Module):
    """Its width of 7 does not divide among two ranks."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)
        self.up, self.down, self.spare = nn.Linear(4, 8), nn.Linear(8, 4), nn.Linear(4, 7)

    def forward(self, x, spare=False):
        x = self.down(self.up(self.norm(self.first(x))).tanh())
        return (self.spare(x) if spare else x).square().mean()


def parallelized(device, world):
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor import parallel as tp

    torch.manual_seed(0)
    mesh = init_device_mesh(device, (world // 2, 2), mesh_dim_names=("dp", "tp"))
    plain = Block().to(device, torch.float64)
    plan = {
        # The norm sees half of the rows, so its gradient comes as a partial sum.
        "first": tp.PrepareModuleOutput(output_layouts=Replicate(), desired_output_layouts=Shard(0)),
        "norm": tp.SequenceParallel(sequence_dim=0),
        "up": tp.ColwiseParallel(input_layouts=Shard(0)),
        "down": tp.RowwiseParallel(),
        "spare": tp.ColwiseParallel(output_layouts=Replicate()),
    }
    return tp.parallelize_module(copy.deepcopy(plain), mesh["tp"], plan), plain, mesh


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def data(step, replica, device):
    generator = torch.Generator().manual_seed(10 * step + replica)
    return torch.randn(4, 4, generator=generator, dtype=torch.float64).to(device)


def tensor_parallel(rank, world, device, config):
    from torch.distributed.tensor.experimental import implicit_replication

    net, plain, mesh = parallelized(device, world)
    model = gradhooks.DataParallel(net, device_mesh=mesh["dp"], config=config)
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.01, foreach=True) for each in (net, plain)]
    for step in range(5):
        for optimizer in optimizers:
            optimizer.zero_grad(set_to_none=step != 2)
        for part in range(2):
            for replica in range(2):
                arguments = data(2 * step + part, replica, device), (step, replica) == (3, 1)
                (plain(*arguments) / 2).backward()
                if replica == rank // 2:
                    with nullcontext() if part else model.no_sync():
                        model(*arguments).backward()
        for ours, theirs in zip(net.parameters(), plain.parameters(), strict=True):
            assert type(ours.grad) is type(ours.data) or theirs.grad is None
            torch.testing.assert_close(whole(ours.grad), theirs.grad)
        for each, optimizer in zip((net, plain), optimizers, strict=True):
            with implicit_replication():
                nn.utils.clip_grad_norm_(each.parameters(), 0.05)
            optimizer.step()
        if step == 3:
            saved = optimizers[0].state_dict()
            optimizers[0].load_state_dict(saved)
            for number, state in optimizers[1].state_dict()["state"].items():
                assert type(saved["state"][number]["exp_avg"]) is type(list(net.parameters())[number].data)
                if device == "cpu":
                    torch.testing.assert_close(whole(saved["state"][number]["exp_avg"]), state["exp_avg"])
    model.check_weights()
    torch.testing.assert_close([whole(p) for p in net.parameters()], list(plain.parameters()))


@pytest.mark.parametrize(
    "config", [{}, {"optimizer": {"shard": True, "overlap": True}}], ids=["whole", "sharded"]
)
def test_dtensor_parameters_are_averaged_over_the_replicas(run_on, config):
    run_on(4, tensor_parallel, config)


def localised_by_the_script(rank, world):
    from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform

    ends = []
    for wrapper in (nn.parallel.DistributedDataParallel, gradhooks.DataParallel):
        net, _, mesh = parallelized("cpu", world)
        _pre_dp_module_transform(net)
        model = wrapper(net, process_group=mesh["dp"].get_group())
        ends.append(list(model.parameters()))
        optimizer = torch.optim.SGD(ends[-1], lr=0.1)
        for step in range(3):
            optimizer.zero_grad()
            model(data(step, rank // 2, "cpu"), spare=True).backward()
            optimizer.step()
    torch.testing.assert_close(*ends)


def test_a_script_that_uses_ddps_own_transform_trains_as_under_ddp(run):
    run(4, localised_by_the_script)


def refusals(rank, world):
    from torch.distributed.fsdp import fully_shard

    net, plain, mesh = parallelized("cpu", world)
    with pytest.raises(gradhooks.MismatchError, match=r"'up.weight' is .*number 0 on ranks 0, 2, but"):
        gradhooks.DataParallel(net)
    with pytest.raises(gradhooks.UnsupportedError, match="fully_shard reduces its own"):
        gradhooks.DataParallel(fully_shard(plain, mesh=mesh["tp"]), device_mesh=mesh["dp"])


def test_ranks_that_hold_different_shards_are_no_replicas(run):
    run(4, refusals)


def experts(rank, world, device):
    from examples import experts as example

    net = example.train(torch.empty(0, device=device).device, steps=4)
    embed, router, all_experts = example.make_parts()
    optimizer = torch.optim.SGD(
        nn.ModuleList([embed, router, *all_experts]).parameters(), lr=0.5, momentum=0.9
    )
    for step in range(4):
        x, y = map(torch.cat, zip(*(example.make_batch(step, each) for each in range(world)), strict=True))
        gate, chosen = router(x := embed(x)).softmax(1).max(1)
        out = torch.stack([expert(x) for expert in all_experts])[chosen, range(len(x))]
        optimizer.zero_grad()
        nn.functional.mse_loss(out * gate[:, None], y).backward()
        optimizer.step()
    expected = nn.ModuleList([embed, router, all_experts[rank % example.EXPERTS]])
    torch.testing.assert_close(list(net.parameters()), list(expected.parameters()), check_device=False)


def test_the_example_with_experts_on_their_own_group(run_on):
    run_on(4, experts)
