"""The checks. Each runs on all ranks, and returns what was wrong on this one, or None.

They judge only after their last collective, so that a wrong result on one rank leaves no peer waiting.
"""

import copy
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradhooks._torch.cuda import spin
from gradhooks.codecs.base import Codec, Payload
from gradhooks.comm.transport import Transport
from gradhooks.errors import BackwardError
from gradhooks.hooks.grad_hooks import register_grad_hook
from gradhooks.parallel import DataParallel
from gradhooks.plan import BucketPlan, Plan
from gradhooks.selftest.trial import Gradients, Trial, difference

Check = Callable[[torch.device], str | None]
SETTLED = 25  # steps, by which `auto` has measured and changed its plan


def torch_all_reduce(device: torch.device) -> str | None:
    world = dist.get_world_size()
    values = torch.full((1 << 16,), dist.get_rank() + 1.0, device=device)
    dist.all_reduce(values)
    return None if bool((values == world * (world + 1) / 2).all()) else "the sum is wrong, without gradhooks"


def mean_gradients(device: torch.device, config: dict[str, Any], **shape: Any) -> str | None:
    trial = Trial(device, **shape)
    return trial.judge(trial.run(trial.wrap(**config)))


def accumulation(device: torch.device) -> str | None:
    trial = Trial(device)
    model = trial.wrap()
    with model.no_sync():
        trial.loss(model, 0).backward()
    trial.loss(model, 1).backward()
    trial.loss(model, 2).backward()
    return difference(trial.gradients(), trial.expected(0, 1, 2))


def weights_of_ddp(device: torch.device) -> str | None:
    trial = Trial(device, SETTLED)
    peer = DistributedDataParallel(copy.deepcopy(trial.net))
    weights: list[Gradients] = []
    for model in (trial.wrap(strategy={"name": "auto"}), peer):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        for step in range(trial.steps):
            optimizer.zero_grad()
            trial.loss(model, step).backward()
            optimizer.step()
        weights.append({name: parameter.detach() for name, parameter in model.named_parameters()})
    return difference(weights[0], weights[1])


def codec(device: torch.device, name: str, tolerance: float, steps: int = 3) -> str | None:
    trial = Trial(device, steps)
    found = trial.run(trial.wrap(codec={"name": name}))
    ours = torch.cat([gradient.flatten() for gradient in found[-1].values() if gradient is not None])
    dist.broadcast(first := ours.clone(), 0)
    return trial.judge(found, tolerance) if torch.equal(ours, first) else "it decoded other bits than rank 0"


def compact_hop(device: torch.device, dtype: str) -> str | None:
    """One gradient fits in 16 bits, and the other needs a repair."""

    def gradients(rank: int) -> list[torch.Tensor]:
        values = torch.randn(2, 100_003, generator=torch.Generator().manual_seed(rank)).to(device)
        return [values[0].to(getattr(torch, dtype)).float(), values[1]]

    net = torch.nn.ParameterDict({name: torch.zeros(100_003, device=device) for name in ("narrow", "wide")})
    with tempfile.TemporaryDirectory() as folder:
        Plan("auto", (BucketPlan(tuple(net), 0, compact=dtype),)).save(path := f"{folder}/plan.json")
        model = DataParallel(net, config={"strategy.plan": path, "watchdog.abort_after": "2 min"})
    torch.autograd.backward(list(model.parameters()), gradients(dist.get_rank()))
    everyone = zip(*map(gradients, range(dist.get_world_size())), strict=True)
    expected: Gradients = {name: torch.stack(each).mean(0) for name, each in zip(net, everyone, strict=True)}
    return difference({name: parameter.grad for name, parameter in net.items()}, expected, 1e-6)


class PlantedError(Exception):
    pass


def failed_backward(device: torch.device) -> str | None:
    def fail(grad: torch.Tensor) -> None:
        raise PlantedError("planted by the self-test")

    trial = Trial(device)
    model = trial.wrap()
    with ExitStack() as hooks:
        if trial.rank == trial.world - 1:
            hooks.enter_context(register_grad_hook(trial.net.embed.weight, fail))
        problem: str | None = "backward did not raise"
        try:
            trial.loss(model, 0).backward()
        except (PlantedError, BackwardError):
            problem = None
    return trial.judge(trial.run(model)) or problem


def _delay(device: torch.device) -> None:
    """Holds up the current stream, or thread, far longer than the rest of a step takes to be queued."""
    if device.type == "cuda":
        spin(40_000_000)
    else:
        time.sleep(0.01)


def slow_backward(device: torch.device) -> str | None:
    """A reduction that did not wait for backward's stream would sum the last step's bucket."""

    def late(grad: torch.Tensor) -> torch.Tensor:
        _delay(device)
        return grad.clone()

    trial = Trial(device)
    for parameter in trial.net.parameters():
        register_grad_hook(parameter, late)
    return trial.judge(trial.run(trial.wrap()))


class SlowCodec(Codec):
    """Exact, and late. A codec is the public way onto the side stream."""

    def reduce(self, payload: Payload, transport: Transport) -> None:
        _delay(payload.buffer.device)
        transport.all_reduce(payload.buffer)


def slow_reduction(device: torch.device) -> str | None:
    """A caller that did not wait for the side stream would copy its own rank's gradients."""
    return mean_gradients(device, {"codec": {"name": f"{__name__}:SlowCodec"}})


def no_host_sync(device: torch.device) -> str | None:
    trial = Trial(device, SETTLED)
    model = trial.wrap(strategy={"name": "auto"})
    trial.run(model)  # NCCL connects, and the plan settles
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = trial.run(model)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return trial.judge(found)


def _strategy(name: str, steps: int = 3, **keys: Any) -> Check:
    return partial(mean_gradients, config={"strategy": {"name": name, **keys}}, steps=steps)


CHECKS: dict[str, Check] = {
    "torch's own all-reduce": torch_all_reduce,
    "strategy auto": _strategy("auto", SETTLED),
    "strategy size": _strategy("size", bucket_size="8 KiB"),
    "strategy per_parameter": _strategy("per_parameter"),
    "strategy single": _strategy("single"),
    "strategy layer": _strategy("layer"),
    "strategy groups": _strategy("groups", groups=[["shared.*"], ["experts.*"]]),
    "transport collective": partial(mean_gradients, config={"transport": "collective"}),
    "no overlap": partial(mean_gradients, config={"overlap": False}),
    "parameters unused on some or all ranks": partial(mean_gradients, config={}, experts=5),
    "checkpointing with a shared layer": partial(mean_gradients, config={}, recompute=True),
    "accumulation, with and without no_sync": accumulation,
    "the weights that DDP ends with": weights_of_ddp,
    "compact hop in bfloat16": partial(compact_hop, dtype="bfloat16"),
    "compact hop in float16": partial(compact_hop, dtype="float16"),
    "codec bf16": partial(codec, name="bf16", tolerance=0.05),
    "codec fp16": partial(codec, name="fp16", tolerance=0.05),
    "codec int8": partial(codec, name="int8", tolerance=0.1),
    # A projection to low rank is only sure to be nearer than zero is, and only before error feedback.
    "codec powersgd": partial(codec, name="powersgd", tolerance=0.99, steps=1),
    "backward raises on one rank, and all recover": failed_backward,
    "race with a slow backward": slow_backward,
    "race with a slow reduction": slow_reduction,
}
CUDA_CHECKS: dict[str, Check] = {"no host synchronisation in a step": no_host_sync}
