"""One pass over a `BatchSampler`, and which of the loop's actions use up one of its batches."""

import threading


class Pass:
    """The loop may read ahead, skip batches, or step several optimizers for one batch.

    So steps are matched with the loop's requests for batches. A step that follows no new request belongs to
    the same batch as the step before it. Where the loop makes no requests, because it has put the batches
    in a list or reads them on another thread, a new batch begins when an optimizer steps a second time.
    """

    def __init__(self, first: int, accumulation: int) -> None:
        self.first = first
        """The step at which the pass began."""
        self.handed_out = first
        """The step after the last global batch that has left the sampler."""
        self.is_exhausted = False
        """The loop has asked for a batch after the last one."""
        self.is_abandoned = False
        """The iterator was dropped before its end."""
        self.was_read_before_training = False
        """No optimizer stepped until the pass was over, so its batches may have served another purpose."""
        self._accumulation = accumulation
        self._requests = 0  # for micro-batches, since a batch was last counted
        self._reader: int | None = None  # the thread that makes the requests
        self._stepper: int | None = None  # the thread that steps the optimizers
        self._stepped: set[int] = set()  # the ids of the optimizers that have stepped for the current batch
        self._was_counted_by_step = False  # the current batch

    @property
    def is_open(self) -> bool:
        return not (self.is_exhausted or self.is_abandoned)

    @property
    def is_unaccounted(self) -> bool:
        """Whether the loop has taken several batches, and nothing has said that it trained on any."""
        return not self._stepped and self._requests > 2 * self._accumulation

    def batches_used_by_request(self) -> int:
        """This is 1 if the loop goes on to the next batch with no step for the last one."""
        self._requests += 1
        self._reader = threading.get_ident()
        if self._reader != self._stepper or self._requests <= self._accumulation:
            return 0
        self._requests -= self._accumulation
        return 1

    def batches_used_by_step(self, optimizer: object) -> int:
        self._stepper = threading.get_ident()
        if not self._stepped:  # the first requests include those that read ahead
            used, self.was_read_before_training = int(self._requests > 0), not self.is_open
        elif self.is_abandoned:
            used = 0
        elif self._sees_every_request():
            used = int(self._requests >= self._accumulation)
        else:
            used = int(id(optimizer) in self._stepped)
        if used:
            self._requests, self._stepped, self._was_counted_by_step = 0, set(), True
        self._stepped.add(id(optimizer))
        return used

    def batches_used_by_advance(self) -> int:
        """This is 0 if an optimizer's step has counted the current batch already."""
        is_counted = self._was_counted_by_step and not self._requests and self._sees_every_request()
        self._requests, self._was_counted_by_step = 0, False
        return int(not is_counted)

    def _sees_every_request(self) -> bool:
        return self._reader == threading.get_ident() and not self.is_exhausted
