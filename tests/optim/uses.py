"""Things that a script may do with gradients, optimizer state and weights, for the property test to draw.

Each takes a `Side` and one of its parameters. A read returns what it saw.
"""

import copy
import io
import pickle

import numpy as np
import torch
from torch import nn


class Side:
    """A model with its optimizer, and the tensors that the script has kept."""

    def __init__(self, net, make_optimizer):
        self.net, self.make_optimizer, self.optimizer = net, make_optimizer, make_optimizer(net)
        self.kept = {}

    @property
    def grads(self):
        return [p.grad for p in self.net.parameters() if p.grad is not None]


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_data(tensor):
    other = torch.ones(1, device=tensor.device)
    other.data = tensor
    return other.clone()


def noise(like):
    return torch.randn(like.shape, dtype=like.dtype, generator=torch.Generator().manual_seed(3)).to(
        like.device
    )


READS = [
    torch.clone,
    torch.tensor,
    torch.norm,
    saved,
    through_data,
    lambda t: copy.deepcopy(t).detach(),
    lambda t: pickle.loads(pickle.dumps(t)).detach(),
    lambda t: t.data.norm(1),
    lambda t: t.detach().norm(torch.inf),
    lambda t: torch.linalg.vector_norm(t, 3),
    lambda t: torch.linalg.vector_norm(t, -torch.inf),
    lambda t: t.norm(dim=-1),
    lambda t: t.cpu().clone(),
    lambda t: t.flatten()[-1].item(),
    lambda t: t.tolist(),
    lambda t: np.array(t.detach().cpu().numpy()),
    lambda t: torch.as_tensor(t, dtype=torch.complex128),
    lambda t: torch.asarray(t, copy=True),
    lambda t: torch.ones(1, dtype=t.dtype).new_tensor(t),
    lambda t: torch.from_dlpack(t.detach()).clone(),
    lambda t: torch.cat([t.reshape(-1), t.flatten()]),
    lambda t: torch.zeros_like(t).add_(t),
    lambda t: torch.empty_like(t).copy_(t),
    lambda t: torch._foreach_add([t, t], 1),
    lambda t: torch.isfinite(t).all(),
    lambda t: (t.shape, t.stride(), t.abs().max()),
]
"""Of any tensor."""

WRITES = [
    lambda t: t.mul_(0.5),
    lambda t: t.data.div_(-3),
    lambda t: t.mul_(torch.tensor(0.25, dtype=t.dtype, device=t.device)),
    lambda t: t.div_(t.norm() + 0.5),
    lambda t: t.clamp_(-0.004, 0.003),
    lambda t: t.zero_(),
    lambda t: t.add_(noise(t), alpha=0.01),
    lambda t: t.data.copy_(t.flip(0) + 0.01),
    lambda t: t.detach()[..., :1].fill_(0.3) if t.dim() else None,
    lambda t: t.masked_fill_(t.abs() < t.abs().mean(), 0),
    lambda t: torch.mul(t, t.abs().sum().tanh() / 2, out=t),
    lambda t: torch._foreach_mul_([t], 1.5),
    lambda t: setattr(t, "data", t * 0.7),
    lambda t: t.unsqueeze_(0).mul_(2).squeeze_(0) if not t.requires_grad else None,
    lambda t: torch.from_dlpack(t.detach()).mul_(0.6),
    # These change nothing, so one rank may do them alone.
    lambda t: t.add_(0),
    lambda t: t.copy_(t.clone()),
    lambda t: t.mul_(1),
    lambda t: t.clamp_(max=1e9),
]
"""To any tensor."""


def _clip_each(side, _):
    for parameter in side.net.parameters():
        nn.utils.clip_grad_norm_(parameter, 0.01)


def _project(side, _):
    flat = torch.cat([grad.reshape(-1) for grad in side.grads])
    flat -= (flat @ noise(flat)) / len(flat) * noise(flat)
    for grad, part in zip(side.grads, flat.split([grad.numel() for grad in side.grads]), strict=True):
        grad.copy_(part.view(grad.shape))


def _replace_gradient(_, parameter):
    parameter.grad = None if parameter.grad is None else parameter.grad * 2


def _drop_gradient(_, parameter):
    parameter.grad = None


def _replace_state(side, parameter):
    entry = side.optimizer.state[parameter]
    entry.update({key: item * 0.5 for key, item in entry.items() if item.dim()})


def _add_entry(side, parameter):
    if entry := side.optimizer.state.get(parameter):
        entry.setdefault("slow", parameter.detach().clone()).lerp_(parameter, 0.5)


def _hand_over(side, _):
    old, side.optimizer = side.optimizer, side.make_optimizer(side.net)
    side.optimizer.state.update(old.state)


def _load_into_a_new_one(side, _):
    state, side.optimizer = saved(side.optimizer.state_dict()), side.make_optimizer(side.net)
    side.optimizer.load_state_dict(state)


def _lower_rate(side, _):
    side.optimizer.param_groups[0]["lr"] *= 0.5


def _load_weights(side, _):
    side.net.load_state_dict({name: value * 0.9 for name, value in side.net.state_dict().items()})


WHOLE_READS = [
    lambda side, _: nn.utils.clip_grad_norm_(side.net.parameters(), torch.inf),
    lambda side, _: nn.utils.get_total_norm(side.grads, 1),
    lambda side, _: copy.deepcopy(side.optimizer.state_dict()["state"]),
    lambda side, _: copy.deepcopy(side.optimizer).state_dict()["state"],
    lambda side, parameter: set(side.optimizer.state.get(parameter, ())) == {"step"},
    lambda side, _: saved(side.net.state_dict()),
]
WHOLE_WRITES = [
    lambda side, _: nn.utils.clip_grad_norm_(side.net.parameters(), 0.01),
    lambda side, _: nn.utils.clip_grad_norm_(side.net.parameters(), 0.001, torch.inf, foreach=False),
    lambda side, _: side.grads and nn.utils.clip_grad_value_(side.net.parameters(), 0.002),
    lambda side, _: side.grads and _project(side, _),
    lambda side, parameter: side.optimizer.state.pop(parameter, None),
    lambda side, _: side.optimizer.state.clear(),
    _clip_each,
    _replace_gradient,
    _drop_gradient,
    _replace_state,
    _add_entry,
    _lower_rate,
    _load_weights,
]
COLLECTIVE_WRITES = [_hand_over, _load_into_a_new_one]
"""They make a new optimizer, which every rank must do."""
