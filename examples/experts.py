"""Expert parallelism: each rank holds one expert, and only the ranks that hold the same one average it.

torchrun --standalone --nproc-per-node 4 examples/experts.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import gradhooks

WIDTH, EXPERTS = 16, 2


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, sent, received, group):
        ctx.way_back = received, sent, group
        out = rows.new_empty(sum(received), WIDTH)
        dist.all_to_all_single(out, rows.contiguous(), received, sent, group)
        return out

    @staticmethod
    def backward(ctx, grad):
        return AllToAll.apply(grad, *ctx.way_back), None, None, None


class Mixture(nn.Module):
    """Sends each token to the rank that holds its expert, and back."""

    def __init__(self, embed, router, expert, group):
        super().__init__()
        self.embed, self.router, self.expert, self.group = embed, router, expert, group

    def forward(self, x):
        x = self.embed(x)
        gate, chosen = self.router(x).softmax(1).max(1)
        order, sent = chosen.argsort(), torch.stack([(chosen == each).sum() for each in range(EXPERTS)])
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=self.group)
        sent, received = sent.tolist(), received.tolist()
        answers = self.expert(AllToAll.apply(x[order], sent, received, self.group))
        return AllToAll.apply(answers, received, sent, self.group)[order.argsort()] * gate[:, None]


def make_parts():
    torch.manual_seed(0)
    return (
        nn.Linear(WIDTH, WIDTH),
        nn.Linear(WIDTH, EXPERTS),
        [nn.Linear(WIDTH, WIDTH) for _ in range(EXPERTS)],
    )


def make_batch(step, rank):
    x = torch.randn(8 + 4 * rank, WIDTH, generator=torch.Generator().manual_seed(1000 * step + rank))
    return x, x.abs()


def train(device, steps):
    shape = dist.get_world_size() // EXPERTS, EXPERTS
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("copies", "experts"))
    embed, router, experts = make_parts()
    # The model has collectives of its own in backward, and NCCL needs one order on all ranks.
    config = {"overlap": False, "optimizer": {"shard": True}}

    expert = experts[mesh["experts"].get_local_rank()].to(device)
    # An expert's gradient already sums the tokens of EXPERTS ranks, so it is divided by that many.
    for parameter in expert.parameters():
        parameter.register_hook(lambda grad: grad / EXPERTS)
    expert = gradhooks.DataParallel(expert, device_mesh=mesh["copies"], config=config)

    net = Mixture(embed, router, expert, mesh["experts"].get_group()).to(device)
    net._ddp_params_and_buffers_to_ignore = [f"expert.{name}" for name, _ in expert.named_parameters()]
    model = gradhooks.DataParallel(net, config=config)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    for step in range(steps):
        x, y = (each.to(device) for each in make_batch(step, dist.get_rank()))
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        model.weighted(loss, len(x)).backward()
        optimizer.step()
        if dist.get_rank() == 0 and step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    return net


if __name__ == "__main__":
    train(gradhooks.init(), steps=101)
    dist.destroy_process_group()
