"""What `optimizer.shard` does to a step besides its buckets: a smaller update, and a gather of weights."""

from itertools import accumulate

import numpy as np

from gradhooks.config import Config
from gradhooks.report.analysis import Analysis, typical
from gradhooks.report.run import GATHERS
from gradhooks.strategies.cost import GATHER_BUCKET_BYTES, Link

_SCATTERED_CODECS = "none", "bf16", "fp16"
# For each byte of weights: the copies, norms and checks that sharding adds, on a fast core and a fast GPU.
_OWN_MS_PER_BYTE = {"cpu": 0.4e-6, "cuda": 0.5e-9}


class ShardingModel:
    """Of the optimizers that the run has recorded. A run of an earlier release has none."""

    def __init__(self, analysis: Analysis, device: str) -> None:
        self._analysis, self._device = analysis, device
        optimizers = analysis.wrapper.optimizers
        self._weight_bytes, self._state_bytes = (
            max(sum(each[key] for each in optimizers), 0) for key in ("weight_bytes", "state_bytes")
        )
        self._divisions = [each.get("division") for each in optimizers]
        own_ms = typical(analysis.steady["optimizer_ms"])
        self._whole_update_ms = own_ms * (analysis.attempt.world if analysis.is_sharded else 1)
        self.waited_ms = float(np.median(analysis.steady.waits[GATHERS].sum(axis=0).min(axis=1)))

    @property
    def obstacle(self) -> str | None:
        """Why sharding cannot be predicted for this run."""
        if not self._divisions:
            return "the run has no record of an optimizer"
        if None in self._divisions:
            return "optimizer.shard refuses the run's optimizer"
        return "an elastic job cannot shard its optimizer" if self._analysis.attempt.is_elastic else None

    def scatters(self, config: Config) -> bool:
        would = self._analysis.scatters if self._analysis.is_sharded else {*self._divisions} == {"values"}
        return config.optimizer.shard and config.codec.name in _SCATTERED_CODECS and would

    def update_ms(self, config: Config, ranks: int) -> float:
        if not config.optimizer.shard or ranks == 1:
            return self._whole_update_ms
        own_ms = 0.0 if self._analysis.is_sharded else self._weight_bytes * _OWN_MS_PER_BYTE[self._device]
        return self._whole_update_ms / ranks + own_ms

    def gather_ms(self, config: Config, link: Link, ranks: int) -> float:
        """How long the loop waits for the new weights. `link` gives the times of all-reduces."""
        if not config.optimizer.shard or ranks == 1 or not self._weight_bytes:
            return 0.0
        buckets = self._weight_bytes / GATHER_BUCKET_BYTES[self._device]
        whole_ms = self._weight_bytes / 2 * link.ms_per_byte + max(buckets, 1) * link.latency_ms
        return self._exposed(whole_ms) if config.optimizer.overlap else whole_ms

    def memory_bytes(self, config: Config, ranks: int) -> int:
        """What a rank holds of the optimizer's state and of the gradients."""
        gradient_bytes = sum(bucket["bytes"] for bucket in (self._analysis.plan or {}).get("buckets", ()))
        state = self._state_bytes // (ranks if config.optimizer.shard else 1)
        return state + gradient_bytes // (ranks if self.scatters(config) else 1)

    def _exposed(self, whole_ms: float) -> float:
        """Forward is taken to reach each weight as long before its end as backward does after its start."""
        analysis = self._analysis
        profile = analysis.wrapper.profile or {"parameters": [], "backward_ms": 1}
        in_forward = [each for each in reversed(profile["parameters"]) if each.get("ready") is not None]
        forward_ms = typical(analysis.steady["forward_end"] - analysis.steady["forward_start"])
        forward_ms -= typical(analysis.steady.waits[GATHERS][1])
        idle_ms, total = typical(analysis.steady["input_ms"]), sum(each["bytes"] for each in in_forward)
        if total <= 0:
            return max(whole_ms - forward_ms / 2 - idle_ms, 0.0)
        sent = accumulate(each["bytes"] for each in in_forward)
        lateness = (
            whole_ms * done / total - forward_ms * (1 - each["ready"] / max(profile["backward_ms"], 0.001))
            for each, done in zip(in_forward, sent, strict=True)
        )
        return max(max(lateness) - (0.0 if self._device == "cuda" else idle_ms), 0.0)
