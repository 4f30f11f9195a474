"""What broke a job: a NaN, an error or a hang. A failure leads the report, with or without steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gradhooks.errors import name_ranks
from gradhooks.report.run import Attempt, Event, Run
from gradhooks.report.text import count, printable, shortened
from gradhooks.report.wording import Line
from gradhooks.telemetry.records import THE_LOSS
from gradhooks.text import escaped_lines

SHOWN_EVENTS = 5
_HEADLINE_LENGTH = 800
_MESSAGE_LENGTH = 6000
_SLACK_SECONDS = 1.0  # between two moments that are too close, or on clocks too different, to put in order


@dataclass(frozen=True)
class NonFinite:
    """The first step in which some rank's own gradient was not finite."""

    step: int
    rank: int
    ranks: list[int]  # all that had one in that step
    parameter: str  # the first on `rank`
    wrapper: int
    attempt: int


@dataclass(frozen=True)
class Fault:
    """An error or a warning, and where in the run it belongs."""

    event: Event
    attempt: int  # a position in `Run.attempts`; -1 or one past the end for an attempt that left no rank file

    @property
    def is_error(self) -> bool:
        return self.event.level == "error"

    @property
    def summary(self) -> str:
        """All of an error on one line. A hang warning says what is wrong in its first line."""
        parts = [line.strip() for line in self.event.message.splitlines() if line.strip()]
        text = shortened(" ".join(parts if self.is_error else parts[:1]), _HEADLINE_LENGTH)
        return printable(text)


class Failures:
    def __init__(self, run: Run, attempt: int | None = None) -> None:
        """Of the whole run, or of one attempt as if the run had ended with it."""
        self._run = run
        attempts = range(len(run.attempts)) if attempt is None else [attempt]
        self.nonfinite = _first_nonfinite(run, attempts)
        self._all = sorted(_all_faults(run), key=lambda f: (not f.is_error, -f.attempt, f.event.first_time))
        if attempt is None:
            went_on = max(
                (n for n in attempts if run.attempts[n].steps or run.attempts[n].changes), default=0
            )
            recent = [fault for fault in self._all if fault.attempt >= went_on]
        else:
            recent = [fault for fault in self._all if fault.attempt == attempt]
        # The faults that the job did not get over: the latest attempt's first, and its errors before hangs.
        self._fatal = sorted(filter(self._is_fatal, recent), key=lambda fault: -fault.attempt)
        self.fault = next(iter(self._fatal), None)
        self.causes = ["nonfinite"] * bool(self.nonfinite) + ["fault"] * bool(self.fault)
        if self.nonfinite and self.fault and self._came_before(self.fault, self.nonfinite):
            self.causes.reverse()

    @property
    def headline(self) -> str | None:
        return self._sentence(self.causes[0]) if self.causes else None

    @property
    def lines(self) -> list[Line]:
        found = [Line("Also", self._sentence(cause)) for cause in self.causes[1:]]
        if born := self.nonfinite:
            alone = len(born.ranks) < self._run.attempts[born.attempt].world
            whose = f"It was in the own gradient of {name_ranks(born.ranks)}, before the sum over ranks."
            spoilt = "Unless the script skipped that step, the weights are spoilt."
            look = (
                "the batch and the device there" if alone else "the loss, the learning rate and the precision"
            )
            stop = "To stop at such a step: --set watchdog.on_nonfinite=error."
            if born.parameter == THE_LOSS:  # a watched job
                whose = f"The loss of {name_ranks(born.ranks)} was the first that was not finite."
                stop = "With --replace-ddp, the report also names the first parameter."
            advice = [Line("Not finite", f"{whose} {spoilt}"), Line("Change", f"Look at {look}. {stop}")]
            found = advice + found if self.causes[0] == "nonfinite" else found + advice
        return found

    def messages(self, *, repeat_verdict: bool = True) -> list[str]:
        """Errors and warnings in full: the fatal ones first, then the other errors, the earliest first."""
        # A crash brings an error from every rank, and those must not crowd out the warning that explains it.
        hangs = [fault for fault in self._fatal if not fault.is_error]
        ordered = [*self._fatal[:1], *hangs[:1], *self._fatal, *self._all]
        faults = list({id(fault): fault for fault in ordered}.values())
        if not repeat_verdict and self.fault and self.fault.summary == self.fault.event.message.strip():
            del faults[0]
        found = [self._message(fault) for fault in faults[:SHOWN_EVENTS]]
        if rest := len(faults) - len(found):
            found.append(f"{count(rest, 'more warning')} or errors: see the .jsonl files in the run folder.")
        return found

    def _sentence(self, cause: str) -> str:
        if cause == "nonfinite" and (born := self.nonfinite):
            where = f"on rank {born.rank}, in {printable(born.parameter, 200)}"
            attempt = f" (attempt {born.attempt})" if len(self._run.attempts) > 1 else ""
            return f"A NaN or an infinity was born at step {born.step:,}{attempt} {where}."
        assert self.fault is not None
        made = [each.last_step for each in self._run.attempts[: self.fault.attempt + 1] if each.steps]
        steps = f"Its last recorded step is {made[-1]:,}" if made else "It recorded no step"
        what = "met an error" if self.fault.is_error else "is stuck, or was when it ended"
        said_by = self.fault.event.said_by
        who = f"{name_ranks(said_by)} reported" if said_by else "the launcher reported"
        return f"The job {what}. {steps}, and {who}: {self.fault.summary}"

    def _message(self, fault: Fault) -> str:
        event = fault.event
        who = f"on {name_ranks(event.said_by)}" if event.said_by else "from the launcher"
        when = f" in attempt {fault.attempt}" if len(self._run.attempts) > 1 or fault.attempt else ""
        when = " before attempt 0" if fault.attempt < 0 else when
        text = escaped_lines(shortened(event.message.strip(), _MESSAGE_LENGTH))
        return f"{printable(event.level, 20).capitalize()} {who}{when}: {text}"

    def _is_fatal(self, fault: Fault) -> bool:
        event, attempts = fault.event, self._run.attempts
        if fault.attempt == len(attempts):
            return fault.is_error or event.stuck
        attempt = attempts[fault.attempt]
        if fault.is_error:
            # The launcher also reports the death of a rank that an elastic job has gone on without.
            is_departure = attempt.is_elastic and not event.said_by
            return not (is_departure and attempt.ended > event.last_time + _SLACK_SECONDS)
        if event.stuck:
            return event.last_time > max(attempt.ended, attempt.resumed)
        # Earlier releases did not mark hang warnings, but theirs name the missing ranks.
        return bool(event.ranks) and event.last_time > attempt.ended + _SLACK_SECONDS

    def _came_before(self, fault: Fault, born: NonFinite) -> bool:
        if fault.attempt != born.attempt:
            return fault.attempt < born.attempt
        attempt = self._run.attempts[born.attempt]
        table = attempt.wrappers[born.wrapper].table
        until = table.rows(np.flatnonzero(table.numbers <= born.step)[-1:])
        return bool(len(until)) and fault.event.first_time < np.nanmin(attempt.origins(until))


def _first_nonfinite(run: Run, attempts: Sequence[int]) -> NonFinite | None:
    """Of several wrappers, the one where it began on fewest ranks: the others will have got it from there."""
    found = []
    for number in attempts:
        for wrapper in run.attempts[number].wrappers.values():
            if records := wrapper.nonfinite:
                first = min(records, key=lambda record: min(record["ranks"]))
                ranks = sorted({rank for record in records for rank in record["ranks"]})
                step = wrapper.table.first_step + first["step"]
                found.append(NonFinite(step, ranks[0], ranks, first["parameter"], wrapper.number, number))
    return min(found, key=lambda each: (each.attempt, len(each.ranks), each.step), default=None)


def _all_faults(run: Run) -> Iterator[Fault]:
    for position, attempt in enumerate(run.attempts):
        yield from (Fault(event, position) for event in attempt.events.values())
    for restarts, event in run.launcher_events:
        yield Fault(event, _position(run.attempts, restarts, event.first_time))


def _position(attempts: list[Attempt], restarts: int, time: float) -> int:
    """The attempt that was running when the launcher gave an event, after so many restarts."""
    same = [position for position, attempt in enumerate(attempts) if attempt.number == restarts]
    if same:
        return max((position for position in same if attempts[position].began <= time), default=same[0])
    # No rank of that attempt wrote a line. If a later attempt ran, the event belongs before it.
    earlier = sum(attempt.number < restarts for attempt in attempts)
    return earlier if earlier == len(attempts) else earlier - 1
