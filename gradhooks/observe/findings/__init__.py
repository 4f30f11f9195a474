"""Mistakes that raise no error: the job runs at full speed and learns less. docs/findings.md has the rules.

A false alarm costs more than a miss, so each check stays silent wherever a sound job could look the same.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gradhooks._torch.patches import Holder
from gradhooks.config.schema import FindingsConfig
from gradhooks.observe.findings import memory, repeated_epoch, same_data
from gradhooks.observe.findings.unneeded_sync import UnneededSync
from gradhooks.telemetry.records import FindingRecord, StepRecord
from gradhooks.text import escaped_lines


class Findings:
    """The checks of one wrapper, or of a watched job. Steps are numbered as in its records."""

    def __init__(
        self, rank: int, world: int, is_speaker: bool, emit: Callable[[Mapping[str, Any]], None]
    ) -> None:
        """Where all ranks of a group would find the same, only the one that `is_speaker` says so."""
        self.config = FindingsConfig()
        self._rank, self._world, self._is_speaker, self._emit = rank, world, is_speaker, emit
        self._step = 0
        self._same_data: same_data.SameData | None = None
        self._epochs: repeated_epoch.RepeatedEpoch | None = None
        self._syncs = UnneededSync()
        self._memory = {"host": memory.Growth(), "GPU": memory.Growth()}
        self._patches = Holder()

    def configure(self, config: FindingsConfig) -> None:
        self.config = config
        if config.repeated_epoch and self._is_speaker and self._epochs is None:
            self._patches.hold(repeated_epoch.distributed_samplers)
            self._epochs = repeated_epoch.RepeatedEpoch()

    def compare_batches(self, group: Any, key: str, peers: Sequence[int]) -> None:
        """`peers` are the data-parallel ranks. They meet in the group's store, under this unique key."""
        if self.config.same_data and 0 in peers and len(peers) > 1 and not same_data.is_about_to_begin():
            self._same_data = same_data.SameData(group, key, self._rank, peers, self._found_same_data)

    def pass_ended(self, step: int) -> None:
        self._step = step
        if self._same_data is not None:
            self._same_data.advance()
        if self._epochs is not None and self.config.repeated_epoch and (message := self._epochs.advance()):
            self.report("repeated_epoch", step, [], message)

    def new_optimizer(self) -> None:
        """A script that trains afresh may well begin with the same order again."""
        if self._epochs is not None:
            self._epochs.forget()

    def step_recorded(self, record: StepRecord) -> None:
        is_wanted = self.config.unneeded_sync and self._is_speaker and self._world > 1
        if is_wanted and (message := self._syncs.see(record)):
            self.report("unneeded_sync", record["step"], [], message)

    def memory_sampled(self, step: int, host_bytes: int, device: torch.device, device_bytes: int) -> None:
        for where, used in (("GPU", device_bytes), ("host", host_bytes)):
            if self.config.memory_growth and (rate := self._memory[where].see(step, used)):
                free = memory.free_host_bytes() if where == "host" else memory.free_gpu_bytes(device, used)
                if message := memory.describe(self._rank, where, rate, free):
                    for each in self._memory.values():  # a leak of tensors often takes host memory too
                        each.stop()
                    self.report("memory_growth", step, [self._rank], message)

    def report(self, kind: str, step: int, ranks: Sequence[int], message: str) -> None:
        """`ranks` is empty where the mistake is the whole job's. Any thread may call this."""
        way_out = f"To turn this check off, set findings.{kind} = false."
        logging.getLogger("gradhooks").warning("gradhooks: %s", f"{escaped_lines(message)} {way_out}")
        record: FindingRecord = {
            "kind": "finding",
            "finding": kind,
            "step": step,
            "ranks": list(ranks),
            "message": message,
        }
        self._emit(record)

    def close(self) -> None:
        if self._same_data is not None:
            self._same_data.close()
        self._same_data = self._epochs = None
        self._patches.release()

    def _found_same_data(self, ranks: Sequence[int], message: str) -> None:
        self.report("same_data", self._step, ranks, message)
