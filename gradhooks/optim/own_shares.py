"""For the length of one step, make an optimizer's groups and state name the tensors that this rank steps.

Those are its shares of the parameters, or their float32 masters. Between steps it is as the user made it.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from gradhooks._torch import dtensor
from gradhooks._torch.autograd import foreach_copy, version
from gradhooks._torch.ddp import plain_torch
from gradhooks.hooks.optimizer_kinds import is_torchs, may_write_gradients
from gradhooks.optim import masters
from gradhooks.optim.sharding import Sharding, WrittenGradients
from gradhooks.optim.share import Share, State, gradients_of, values_of
from gradhooks.optim.state import Loan


class OwnShares:
    """A context manager around the optimizer's own step."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        shares: Mapping[int, Share],
        sharding_of: Mapping[Share, Sharding],
        master_of: Mapping[Share, masters.Master],
    ) -> None:
        """`shares` go by their parameters' ids."""
        self.used: dict[Share, State] = {}  # afterwards, the items of each entry that the optimizer has used
        self.written: WrittenGradients = {}
        self._optimizer, self._shares, self._state = optimizer, shares, optimizer.state
        self._sharding_of, self._master_of = sharding_of, master_of
        # Another optimizer might keep a view of its parameter, assign to its `.data`, or write its gradient.
        self._is_known = is_torchs(optimizer)
        self._stepped: dict[Share, torch.Tensor] = {}
        self._loans: dict[Share, Loan] = {}
        self._given: dict[Share, tuple[int, torch.Tensor, int]] = {}  # an address, a gradient and its version

    def __enter__(self) -> "OwnShares":
        groups, shares = self._optimizer.param_groups, self._shares
        self._inner: Any = defaultdict(dict, {k: v for k, v in self._state.items() if id(k) not in shares})
        with plain_torch():
            self._lend()
        self._originals: list[dict[str, Any]] = [
            {key: group[key] for key in ("params", "param_names") if key in group} for group in groups
        ]
        for group, original in zip(groups, self._originals, strict=True):
            found = zip(map(shares.get, map(id, group["params"])), group["params"], strict=True)
            tensors = [self._stepped.get(share) if share else parameter for share, parameter in found]
            for key, items in (original | {"params": tensors}).items():
                group[key] = [item for item, tensor in zip(items, tensors, strict=True) if tensor is not None]
        self._optimizer.state = self._inner
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._optimizer.state = self._state
        for group, original in zip(self._optimizer.param_groups, self._originals, strict=True):
            group.update(original)
        if kind is None:
            with plain_torch():
                self._take_back()
        self._stepped, self._loans, self._given = {}, {}, {}

    def _lend(self) -> None:
        shares = [s for s in self._shares.values() if s.is_stepped_here and s.parameter.grad is not None]
        to_follow = []
        for share, grad in zip(
            shares, gradients_of(shares, may_write_gradients(self._optimizer)), strict=True
        ):
            if sharding := self._sharding_of.get(share):
                self._loans[share] = sharding.state.lend(share, self._state)
                own = self._loans[share].state
            else:
                own = self._state.get(share.parameter, {})
            if share.has_master:
                values, has_history = self._master_of[share].take(own)
                to_follow += [(values, share.weights)] * has_history
                tensor = values if self._is_known else values.detach().requires_grad_()
            elif self._is_known:
                tensor = share.weights
            else:
                tensor = share.part_of_weights(values_of(share.parameter)).requires_grad_()
            tensor.grad = grad = _fitted(grad, tensor, share.is_even)
            self._stepped[share], self._inner[tensor] = tensor, own
            if not self._is_known:
                self._given[share] = tensor.data_ptr(), grad, version(grad)
        masters.follow(to_follow)

    def _take_back(self) -> None:
        weights, new_values = [], []
        for share, tensor in self._stepped.items():
            own = self._inner.pop(tensor, {})
            values = self._master_of[share].put_back(own) if share.has_master else share.weights
            if not self._is_known:
                self._notice_changes(share, tensor, values)
            tensor.grad = None
            if share.has_master:
                weights.append(share.weights)
                new_values.append(values)
            if sharding := self._sharding_of.get(share):
                self.used[share] = sharding.state.take_back(share, self._loans[share], own, self._state)
            else:
                self._state[share.parameter] = own
        if weights:
            foreach_copy(weights, new_values)
        self._state.update(self._inner)

    def _notice_changes(self, share: Share, tensor: torch.Tensor, values: torch.Tensor) -> None:
        address, given, given_version = self._given[share]
        if tensor.data_ptr() != address:
            values.copy_(tensor)
        grad = tensor.grad
        if grad is given and version(given) == given_version:
            return
        if share in self._sharding_of:
            self.written[share] = grad if grad is None else grad.to_dense()
        elif grad is None:
            share.parameter.grad = None
        else:
            dtensor.local(share.parameter.grad).copy_(grad)


def _fitted(grad: torch.Tensor, tensor: torch.Tensor, is_contiguous: bool) -> torch.Tensor:
    """In the tensor's dtype and strides, as fused optimizers assume."""
    if is_contiguous or grad.is_sparse or grad.stride() == tensor.stride():
        return grad if grad.dtype == tensor.dtype else grad.to(tensor.dtype)
    return torch.empty_like(tensor).copy_(grad)
