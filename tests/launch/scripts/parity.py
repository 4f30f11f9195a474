"""Trains with every built-in strategy for 40 steps beside DDP, and compares the weights."""

import copy
import json
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradhooks
from gradhooks.demo import data
from gradhooks.demo.model import LanguageModel, loss

STEPS = 40
STRATEGIES = {
    "auto": {},
    "size": {"bucket_size": "8 KiB"},
    "per_parameter": {},
    "single": {},
    "layer": {},
    "groups": {"groups": [["*.mlp.*"], ["*.qkv.*", "*.project.*"]]},
}


def train(model, text):
    batches = data.batches(text, size=4, length=16, seed=dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    for _, (tokens, targets) in zip(range(STEPS), batches, strict=False):
        optimizer.zero_grad()
        loss(model(tokens), targets).backward()
        optimizer.step()
    return weights(model)


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def main():
    os.environ["GRADHOOKS_HOST_ID"] = f"node-{os.environ['GROUP_RANK']}"  # as if nodes were machines
    gradhooks.init()
    torch.manual_seed(dist.get_rank())  # ranks start apart, so the first broadcast counts too
    net, text = LanguageModel(context=16, width=16, layers=1, heads=2), data.load_text(1 << 16)
    expected = train(DistributedDataParallel(copy.deepcopy(net)), text)
    result = {"rank": dist.get_rank(), "moved": (expected - weights(net)).abs().max().item(), "errors": {}}
    for name, settings in STRATEGIES.items():
        model = gradhooks.DataParallel(copy.deepcopy(net), config={"strategy": {"name": name, **settings}})
        result["errors"][name] = (train(model, text) - expected).abs().max().item()
    with open(f"parity-{dist.get_rank()}.json", "w") as file:
        json.dump(result, file)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
