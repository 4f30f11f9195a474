"""One wrapper's steps in one attempt, as the figures that the terminal, the page and the live line show."""

from functools import cached_property

import numpy as np

from gradhooks.report import buckets
from gradhooks.report.account import make_account
from gradhooks.report.buckets import Bucket, Culprit, Wire
from gradhooks.report.lateness import FEWEST_STEPS, find_stragglers, noise_floor_ms
from gradhooks.report.pauses import SlowStep, slowest_steps
from gradhooks.report.run import Attempt, Run, Table, Wrapper
from gradhooks.report.sample import WARM_UP_STEPS, Sample

SLOWEST_STEPS = 10


class Analysis:
    """`account` holds means, which the verdict rests on. The times here describe a typical step, which
    predictions start from: they are medians over the steady steps, of the median rank."""

    def __init__(self, run: Run, attempt: Attempt, wrapper: Wrapper) -> None:
        self.run, self.attempt, self.wrapper = run, attempt, wrapper
        self.sample = Sample.of(wrapper.table)
        self.settled = settled = self.sample.settled
        number = _most_used_plan(settled)
        chosen = settled["plan"][:, 0].astype(int) == number
        self.steady = steady = settled if chosen.all() else settled.rows(chosen)
        self.plan = plan = wrapper.plans.get(number)
        # The wrapper's device, transport and config during the steady steps.
        self.model = plan["of"] if plan and plan["of"]["config"] else wrapper.model

        floor_ms = noise_floor_ms(self.model["device"])
        self.stragglers = find_stragglers(self.sample, floor_ms)
        self.straggler = next(iter(self.stragglers), None)
        self.account = make_account(run, attempt, self.sample, self.stragglers, floor_ms)

        self.step_ms = max(typical(steady["end"]), 0.001)
        self.phases_ms = {phase: typical(times) for phase, times in steady.phases.items()}
        self.extra_bytes = typical(steady["extra_bytes"])
        self.cut_off_bytes = float(steady["cut_off_bytes"][:, 0].mean())
        self.exposed_ms = exposed_ms = max(typical(steady.exposed), 0.0)
        self.exposed_share = exposed_ms / self.step_ms
        # The step with free communication and nobody late.
        self.floor_ms = max(self.step_ms - exposed_ms, self.step_ms / 1000)
        # The parts of `exposed_ms`: what even the last rank to arrive waits, what the reduction's work takes
        # from backward on CPU ranks, and the rest.
        self.wire_ms = float(np.clip(np.median(steady.waited.min(axis=1)), 0, exposed_ms))
        self.contention_ms = float(np.clip(typical(steady["contention_ms"]), 0, exposed_ms - self.wire_ms))
        self.late_ms = max(exposed_ms - self.wire_ms - self.contention_ms, 0.0)

    def setting(self, table: str, key: str, default: object = None) -> object:
        """From the config as the run recorded it, which may be damaged, or from another release."""
        recorded = self.model["config"].get(table)
        return recorded.get(key, default) if isinstance(recorded, dict) else default

    @property
    def is_sharded(self) -> bool:
        return self.attempt.world > 1 and self.setting("optimizer", "shard") is True

    @property
    def scatters(self) -> bool:
        """Whether the gradients were reduce-scattered in the middle of the steady steps."""
        changes, middle = self.wrapper.scatters, np.median(self.steady.steps)
        return changes.get(max((step for step in changes if step <= middle), default=-1), False)

    @cached_property
    def slowest(self) -> list[SlowStep]:
        return slowest_steps(self.run, self.sample, SLOWEST_STEPS)

    @cached_property
    def wire(self) -> Wire | None:
        return buckets.measure(self.run, self.steady, self.plan)

    @cached_property
    def culprit(self) -> Culprit | None:
        return buckets.find_culprit(self.wire, self.wrapper.profile) if self.wire else None

    @property
    def buckets(self) -> list[Bucket]:
        return self.wire.buckets if self.wire else []


def analyse(run: Run, attempt: Attempt) -> list[Analysis]:
    """Each wrapper that has steps. The one with a late rank comes first, or else the one that waits most."""
    found = [Analysis(run, attempt, wrapper) for wrapper in attempt.wrappers.values() if len(wrapper.table)]
    return sorted(found, key=lambda a: (not a.stragglers, -a.exposed_ms * (a.wrapper.table.steps[-1] + 1)))


def typical(times: np.ndarray) -> float:
    return float(np.median(np.median(times, axis=1)))


def _most_used_plan(table: Table) -> int:
    """Of equals, the later. The plans that `auto` tries during warm-up count only in a very short run."""
    used = table["plan"][:, 0]
    after = used[table.steps >= WARM_UP_STEPS]
    plans, counts = np.unique(after if len(after) >= FEWEST_STEPS else used, return_counts=True)
    return int(plans[::-1][counts[::-1].argmax()])
