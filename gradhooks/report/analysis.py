"""One wrapper's steps in one attempt, as the figures that the terminal, the page and the live line show."""

from functools import cached_property

import numpy as np

from gradhooks.report import buckets
from gradhooks.report.account import make_account
from gradhooks.report.buckets import Bucket, Culprit, Wire
from gradhooks.report.call_sites import CallSite, find_call_sites
from gradhooks.report.evaluation import find_evaluation
from gradhooks.report.lateness import FEWEST_STEPS, find_stragglers, noise_floor_ms
from gradhooks.report.run import Attempt, Run, Table, Wrapper
from gradhooks.report.sample import WARM_UP_STEPS, Sample
from gradhooks.report.slowest import SlowStep, slowest_steps
from gradhooks.report.stock import StockDDP


class Analysis:
    """`account` holds means, which the verdict rests on, and `exposed_ms` is one of them. `step_ms` and the
    phases describe a typical step, which predictions start from: they are medians over the steady steps."""

    def __init__(self, run: Run, attempt: Attempt, wrapper: Wrapper) -> None:
        self.run, self.attempt, self.wrapper = run, attempt, wrapper
        floor_ms = noise_floor_ms(wrapper.model["device"])
        self.evaluation = find_evaluation(run, Sample.of(wrapper.table), floor_ms)
        self.sample = self.evaluation.training
        self.settled = settled = self.sample.settled
        number = _most_used_plan(settled)
        chosen = settled["plan"][:, 0].astype(int) == number
        self.steady = steady = settled if chosen.all() else settled.rows(chosen)
        self.plan = plan = wrapper.plans.get(number)
        # The wrapper's device, transport and config during the steady steps.
        self.model = plan["of"] if plan and plan["of"]["config"] else wrapper.model

        self.stragglers = find_stragglers(self.sample, floor_ms)
        self.straggler = next(iter(self.stragglers), None)
        self.late_ranks = [each.rank for each in self.stragglers]
        self._prompt = ~np.isin(settled.ranks, self.late_ranks)
        overlaps_gather = self.is_sharded and self.setting("optimizer", "overlap") is True
        self.stock = stock = StockDDP.of(wrapper)
        hidden_ms = stock.hidden_delay_ms(steady, self._prompt) if stock and self.stragglers else 0.0
        self.account = make_account(
            run, attempt, self.evaluation, self.stragglers, floor_ms, overlaps_gather, hidden_ms
        )
        # Exposed communication, wherever a user reads of it.
        self.exposed_ms = self.account.mean_ms["communication"]
        self.exposed_share = self.account.share("communication")

        self.step_ms = max(typical(steady["end"]), 0.001)
        self.phases_ms = {phase: typical(times[:, self._prompt]) for phase, times in steady.phases.items()}
        self.extra_bytes = typical(steady["extra_bytes"])
        self.cut_off_bytes = float(steady["cut_off_bytes"][:, 0].mean())
        # How long the reduction holds up a typical rank, and the last rank to arrive.
        self.typical_wait_ms = max(typical(steady.waited + steady["contention_ms"]), 0.0)
        self.least_wait_ms = float(np.clip(np.median(steady.waited.min(axis=1)), 0, self.typical_wait_ms))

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
        return slowest_steps(self.run, self.evaluation, self._prompt, self.account.median_communication_ms)

    @property
    def outlier(self) -> SlowStep | None:
        """The slowest step, if it is slow enough for the verdict to name it."""
        slowest = self.slowest[0]
        return slowest if slowest.step_ms - slowest.evaluation_ms >= 1.5 * self.step_ms else None

    @cached_property
    def call_sites(self) -> list[CallSite]:
        return find_call_sites(self.run, self.evaluation, self.account.communication_ms["collectives"])

    @cached_property
    def wire(self) -> Wire | None:
        return (
            self.stock.wire(self.steady) if self.stock else buckets.measure(self.run, self.steady, self.plan)
        )

    @cached_property
    def culprit(self) -> Culprit | None:
        return buckets.find_culprit(self.wire, self.wrapper.profile) if self.wire else None

    @property
    def buckets(self) -> list[Bucket]:
        return self.wire.buckets if self.wire else []


def analyse(run: Run, attempt: Attempt) -> list[Analysis]:
    """Each wrapper that has steps. The one with a late rank comes first, or else the one that waits most."""
    found = [Analysis(run, attempt, wrapper) for wrapper in attempt.wrappers.values() if len(wrapper.table)]
    return sorted(
        found, key=lambda a: (not a.stragglers, -a.typical_wait_ms * (a.wrapper.table.steps[-1] + 1))
    )


def typical(times: np.ndarray) -> float:
    return float(np.median(np.median(times, axis=1)))


def _most_used_plan(table: Table) -> int:
    """Of equals, the later. The plans that `auto` tries during warm-up count only in a very short run."""
    used = table["plan"][:, 0]
    after = used[table.steps >= WARM_UP_STEPS]
    plans, counts = np.unique(after if len(after) >= FEWEST_STEPS else used, return_counts=True)
    return int(plans[::-1][counts[::-1].argmax()])
