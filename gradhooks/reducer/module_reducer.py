"""All that reduces one module's gradients, as the ranks last agreed on it. It lasts from pass to pass."""

from collections.abc import Collection
from functools import partial
from itertools import compress, count, repeat
from operator import ne
from typing import Protocol

import torch
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from gradhooks._torch import dtensor
from gradhooks._torch.autograd import in_backward, is_reentrant_checkpoint, post_accumulate_hooks, walk
from gradhooks.buckets.buffer import GradientBuffer
from gradhooks.buckets.layout import Bucket, Form, Layout, gradient_forms
from gradhooks.buckets.shards import as_shards
from gradhooks.codecs import Codec
from gradhooks.comm.communicator import Communicator
from gradhooks.comm.stream import Channel
from gradhooks.config import Config
from gradhooks.hooks.comm_hooks import CommHook
from gradhooks.hooks.reduce_hooks import WrapperHook, find_wrapper_hook, run_last
from gradhooks.plan import Plan
from gradhooks.planning.planner import Planner
from gradhooks.reducer.accumulators import Accumulators
from gradhooks.reducer.bucket_reducer import BucketReducer
from gradhooks.reducer.fast_paths import FastPaths
from gradhooks.reducer.readiness import Participant, Readiness
from gradhooks.reducer.scatter.policy import ScatterPolicy
from gradhooks.strategies import ParameterInfo


class Inventory(Protocol):
    """What a module holds."""

    parameters: dict[str, torch.Tensor]
    sparse: set[int]  # the ids of sparse embeddings' tables
    large_tables: set[int]  # the ids of those that are worth splitting


class ModuleReducer:
    planner: Planner
    layout: Layout
    buffer: GradientBuffer  # which follows a new layout from the next pass on

    def __init__(
        self,
        owner: Participant,
        comm: Communicator,
        config: Config,
        inventory: Inventory,
        names: list[str],
        codec: Codec | None,
        comm_hook: CommHook | None,
        earlier: "ModuleReducer | None",
    ) -> None:
        """Collective. `names` are the parameters to reduce. If this raises, `earlier` is as it was."""
        self.names, self.parameters = names, [inventory.parameters[name] for name in names]
        self.shards = as_shards(self.parameters)  # whose `.grad` is a plain tensor
        self._forms = gradient_forms(self.shards)
        self.channels = _connect(comm, config, inventory, self._forms)
        self.overlaps = config.overlap and all(channel.may_overlap for channel in self.channels.values())
        wants_scatter = config.optimizer.shard and config.optimizer.reduce_scatter and comm_hook is None
        self.scatter = ScatterPolicy(
            comm.world, self.parameters, self._forms, inventory.sparse, codec, wants_scatter
        )
        self.bucket_reducer = BucketReducer(
            comm, self.channels, self.parameters, codec, comm_hook, self.scatter.is_possible
        )
        streams = [self.channels[form.kind.device].stream for form in self._forms]
        self.readiness = Readiness(self.parameters, streams, owner)
        self.accumulators = Accumulators(self.parameters, [each.stream for each in self.channels.values()])
        tables = [number for number, p in enumerate(self.parameters) if id(p) in inventory.large_tables]
        self.fast_paths = FastPaths(comm, config, names, self.parameters, tables, self.readiness)
        self._hooks: list[WrapperHook] = []
        self._hook_tables: list[dict[int, object]] = []
        self._user_hooks = 0  # how many the last pass had
        self._has_walked = False  # a graph since the last pass, in search of checkpoints
        self._placement_hooks: list[RemovableHandle] = []
        self._replayed: list[torch.UntypedStorage] = earlier._replayed if earlier else []
        same = earlier if earlier is not None and self._has_same_gradients(earlier) else None
        self.planner = Planner(
            comm.control,
            comm.world,
            config,
            same.planner.parameters if same else self._expected_order(inventory.sparse),
            [names[number] for number in tables],
            order_is_known=same is not None and same.planner.order_is_known,
            has_comm_hook=comm_hook is not None,
        )
        # The same buffer serves again, so that a new config does not move `.grad`.
        self._kept = same.buffer if same and self._can_keep_buffer_of(same) else None
        self.layout = same.layout if same and self._kept else self._layout_for(self.planner.plan)

    def attach(self, owner: Participant) -> None:
        """Collective. Hook the parameters and allocate the buffer, once the earlier reducer has let go."""
        for number, (hook, parameter) in enumerate(zip(self.readiness.hooks, self.parameters, strict=True)):
            has_left = partial(self.readiness.has_left, number)
            self._hooks.append(WrapperHook(hook, self.names[number], parameter, owner, has_left))
            if dtensor.is_dtensor(parameter) and parameter.requires_grad:
                self._placement_hooks.append(parameter.register_hook(partial(dtensor.placed_like, parameter)))
        self._hook_tables = list(map(post_accumulate_hooks, self.parameters))
        self.adopt(self.planner.plan, reorder=False)
        kept, self._kept = self._kept, None
        self.buffer = kept or GradientBuffer(self.layout, self.shards, self.channels)
        if kept is None and not self.scatter.is_on:
            self.buffer.claim(self.layout)

    def adopt(self, plan: Plan, reorder: bool) -> None:
        """Collective, between passes. Only the buckets' edges move, unless the plan needs another order."""
        if (reorder or not self.layout.fits(plan)) and (
            other := self._layout_for(plan)
        ).order != self.layout.order:
            self.layout = other
        self.buckets = self.layout.cut(plan)
        self.queue: list[Bucket] = [bucket for bucket in self.buckets if bucket.plan.split != "rows"]
        self.queued = [number for bucket in self.queue for number in bucket.numbers]
        self.has_compact_hop = any(bucket.plan.compact for bucket in self.queue)
        self.readiness.use(self.queue)
        special = self.fast_paths.use(self.buckets, self.bucket_reducer.is_plain)
        self.bucket_reducer.use(self.layout, self.queue, special)

    def keep_for_replay(self) -> None:
        """A CUDA graph has recorded the buffer's addresses, and may be replayed whatever becomes of this."""
        self.planner.freeze()
        self.scatter.require_whole(range(len(self.names)))
        self._replayed += self.buffer.memory()

    def look_for_checkpoints(self, roots: Collection[Node]) -> None:
        """A reentrant one may deliver a gradient in several parts, and a user's hook must see their sum."""
        if not self.readiness.may_come_in_parts and self._count_user_hooks():
            self.readiness.may_come_in_parts = in_backward() or any(map(is_reentrant_checkpoint, walk(roots)))
            self._has_walked = True

    def hold_back_hooked_gradients(self) -> None:
        """Before a pass. A gradient with a user's hook leaves early only if it is known to come whole."""
        has_walked, earlier = self._has_walked, self._user_hooks
        self._has_walked, self._user_hooks = False, self._count_user_hooks()
        if self._user_hooks and (
            self.readiness.may_come_in_parts or not has_walked or self._user_hooks != earlier
        ):
            for number, table in enumerate(self._hook_tables):
                if len(table) > 1:
                    self.readiness.hold_back_once(number)

    def check_hooks(self) -> bool:
        """False if ours are gone. They take `.grad` away, so they go behind any that the user has added."""
        if not self._count_user_hooks():
            return True
        for number in compress(count(), map(ne, map(len, self._hook_tables), repeat(1))):
            if find_wrapper_hook(self.parameters[number]) is None:
                return False
            if run_last(self.parameters[number]) and in_backward():
                self.readiness.hold_back_once(number)  # autograd may be going through the old order
        return True

    def release(self) -> None:
        """Remove the hooks, and let go of the parameters and the memory. The buckets' sizes stay."""
        for hook in self._hooks:
            hook.handle.remove()
        while self._placement_hooks:
            self._placement_hooks.pop().remove()
        self._hooks, self._hook_tables, self.parameters, self.shards, self._replayed = [], [], [], [], []
        self.bucket_reducer.release()
        if hasattr(self, "readiness"):
            self.readiness.release()
        for name in ("buffer", "readiness", "accumulators", "fast_paths"):
            vars(self).pop(name, None)

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        return dict(zip(self.names, map(dtensor.local, self.parameters), strict=True))

    def _count_user_hooks(self) -> int:
        return sum(map(len, self._hook_tables)) - len(self._hook_tables)

    def _layout_for(self, plan: Plan) -> Layout:
        order = [name for bucket in plan.buckets for name in bucket.names]
        return Layout(self.names, self._forms, order, padded=self.bucket_reducer.is_plain)

    def _expected_order(self, sparse: Collection[int]) -> list[ParameterInfo]:
        """The reverse of the module's, as in DDP. A sparse embedding gets no slot."""
        described = zip(self.names, self.parameters, self._forms, strict=True)
        return [_info(name, form) for name, p, form in reversed(list(described)) if id(p) not in sparse]

    def _has_same_gradients(self, other: "ModuleReducer") -> bool:
        return (self.names, self._forms) == (other.names, other._forms) and all(
            mine is theirs for mine, theirs in zip(self.parameters, other.parameters, strict=True)
        )

    def _can_keep_buffer_of(self, other: "ModuleReducer") -> bool:
        return self.channels == other.channels and self.bucket_reducer.is_plain == other.layout.padded


def _connect(
    comm: Communicator, config: Config, inventory: Inventory, forms: list[Form]
) -> dict[torch.device, Channel]:
    sizes = {parameter.device: 0 for parameter in inventory.parameters.values()}
    for kind, shape, _ in forms:
        sizes[kind.device] += shape.numel() * kind.dtype.itemsize
    return {device: comm.gradient_channel(device, config.transport, size) for device, size in sizes.items()}


def _info(name: str, form: Form) -> ParameterInfo:
    dtype, device = form.kind
    return ParameterInfo(
        name, form.shape.numel() * dtype.itemsize, str(dtype).removeprefix("torch."), str(device)
    )
