"""The records that a reducer emits, one JSON object to a line of `rank-N.jsonl`."""

from typing import Any, Literal, NotRequired, TypedDict

FORMAT = 1
"""The run folder's version. New kinds of record and new fields do not change it."""
THE_LOSS = "the loss"
"""What a watched job's `nonfinite` record has in place of a parameter's name."""


class StartRecord(TypedDict):
    """A process opened the file. The lines up to the next such record are its own."""

    kind: Literal["start"]
    time: float
    run_id: str  # the same on all ranks, and new for each start or restart
    attempt: int
    rank: int
    world: int
    host: str
    pid: int
    clock_offset: float  # seconds that turn this host's Unix time into rank 0's
    job: str | None  # identifies the torchrun agent, which outlives restarts
    generation: NotRequired[int]  # in an elastic job: which of the attempt's process groups, from 1


class ModelRecord(TypedDict):
    """A wrapper joined the job, or changed its config."""

    kind: Literal["model"]
    model: int  # the wrapper's number, the same on all ranks
    name: str  # the wrapped module's class
    device: str
    transport: str  # what carries the buckets: nccl, tcp, gloo, shared_memory, or shared_memory+tcp or +gloo
    config: dict[str, Any]
    first_step: NotRequired[int]  # the job's own number for this attempt's step 0, if it is not 0
    watched: NotRequired[Literal["ddp", "fsdp2", "other"]]  # what reduces a watched job's gradients
    copies_back: NotRequired[bool]  # a watched DDP copies each mean from its bucket into `.grad`


class PlannedBucket(TypedDict):
    bytes: int
    parameters: list[str]
    split: str | None  # "tied": an embedding's dense part; "rows": an embedding sent as rows alone
    compact: NotRequired[str]  # the 16-bit dtype of its first hop


class PlanRecord(TypedDict):
    """The buckets from `step` on, in launch order."""

    kind: Literal["plan"]
    model: int
    plan: int
    step: int
    strategy: str
    reason: str
    buckets: list[PlannedBucket]


class ParameterTiming(TypedDict):
    name: str
    bytes: int
    dtype: str
    ready: float | None  # ms after backward began; None if no gradient came
    dense_ready: float | None  # a tied embedding that could be split: when its dense part was ready
    row_bytes: int | None  # an embedding that could be split: the size of the rows that this rank touched
    embedding: NotRequired[Literal["tied", "plain"]]  # an embedding's table, under any strategy
    fits: NotRequired[str]  # the 16-bit dtype that held this float32 gradient, or a tied one's dense part


class ProfileRecord(TypedDict):
    """When each gradient is ready on this rank: medians of a few steps, in order of readiness."""

    kind: Literal["profile"]
    model: int
    step: int
    backward_ms: float
    parameters: list[ParameterTiming]


class OptimizerRecord(TypedDict):
    """An optimizer has taken its first step on some of this wrapper's parameters."""

    kind: Literal["optimizer"]
    model: int
    name: str  # its class
    weight_bytes: int  # of those parameters
    state_bytes: int  # for those parameters, as if nothing were sharded
    division: str | None  # what `optimizer.shard` can give a rank: "values", "tensors", or None if it refuses


class ScatterRecord(TypedDict):
    """From `step` on, gradients are reduce-scattered, or are all-reduced again."""

    kind: Literal["scatter"]
    model: int
    step: int
    on: bool


class BucketTiming(TypedDict):
    index: int  # into the plan's buckets
    bytes: int  # before any codec
    ready: float  # its last gradient had come
    launched: float  # handed to the side stream or thread
    started: float  # its turn came there
    finished: float
    last: str  # the parameter that came last


class Skipped(TypedDict):
    """The steps since the wrapper's previous line, which a long run does not write one by one."""

    steps: int
    step_ms: float  # mean
    exposed_ms: float  # mean, with forward_wait and contention_ms
    max_step_ms: float


class StepRecord(TypedDict):
    """One optimizer step. Times are ms after `time`, on the device's clock under CUDA."""

    kind: Literal["step"]
    model: int
    step: int  # from 0, the same on all ranks
    plan: int
    time: float  # this host's Unix time when the wrapper's previous step ended; step 0: at its forward
    forward_start: float  # of the first forward since then; equal to backward_start if none was seen
    forward_wait: float  # ms that forwards then spent waiting for peers, to broadcast buffers
    forward_end: float  # of the last forward
    backward_start: float
    backward_end: float  # autograd's own work is done, and the wait begins
    end: float  # the step's length: backward returns
    exposed_ms: float  # end - backward_end
    extra_bytes: int  # sent after the buckets: embedding rows, sparse and late gradients
    buckets: list[BucketTiming]  # on disk, empty where the size bound left them out
    cut_off_bytes: NotRequired[int]  # of the gradients in compact buckets that also needed a repair
    contention_ms: NotRequired[float]  # CPU ranks: how much of backward went to the reduction's work
    input_ms: NotRequired[float]  # from any backward to the next forward, outside optimizers and collectives
    optimizer_ms: NotRequired[float]
    collective_ms: NotRequired[list[float]]  # in the user's own: before forward, in forward, in backward
    gather_ms: NotRequired[list[float]]  # waiting for a sharded optimizer's weights, in the same places
    reduction_ms: NotRequired[list[float]]  # waiting for earlier passes' reductions or FSDP2's, likewise
    no_grad_ms: NotRequired[float]  # in a model's passes under no_grad, between a backward and a forward
    sites: NotRequired[dict[str, list[float]]]  # the costliest of the script's collectives: calls and ms
    passes: NotRequired[int]  # how many timed backward passes the step had, if more than one
    extra_reductions: NotRequired[int]  # how many of those could have run under no_sync, and did not
    recount: NotRequired[bool]  # the earlier lines from this number on were passes of the step before it
    gc_ms: NotRequired[float]  # in Python's collector
    places: NotRequired[dict[str, list[str]]]  # by phase, the `Place` where the rank was seen most
    skipped: NotRequired[Skipped]  # added by the recorder


class NonFiniteRecord(TypedDict):
    """A step in which some ranks' own gradients held a NaN or an infinity."""

    kind: Literal["nonfinite"]
    model: NotRequired[int]  # always there on disk
    step: int
    ranks: list[int]
    parameter: str  # the first on the lowest of those ranks
    overflow: bool  # a GradScaler skipped the step


class FiguresRecord(TypedDict):
    """What this rank has measured in one step. Each figure may come in a record of its own."""

    kind: Literal["figures"]
    model: int
    step: int
    grad_norm: NotRequired[float]  # of the mean gradient
    layers: NotRequired[dict[str, float]]  # the parameters with the largest shares of that norm's square
    own_grad_norm: NotRequired[float]  # before the sum over ranks
    is_notable: NotRequired[bool]  # that norm is far above its recent range
    memory_bytes: NotRequired[int]  # the peak so far, on the device that trains


class FindingRecord(TypedDict):
    """A mistake that raises no error, in the words that the user saw."""

    kind: Literal["finding"]
    model: NotRequired[int]  # always there on disk
    finding: str  # its kind
    step: int
    ranks: list[int]  # empty if it is the whole job's
    message: str


class EventRecord(TypedDict):
    """A warning or a fault, in the words that the user saw."""

    kind: Literal["event"]
    time: float
    level: Literal["warning", "error"]
    message: str
    ranks: list[int]  # the ranks at fault, if known
    stuck: NotRequired[bool]  # this is a warning of a long wait
    attempt: NotRequired[int]  # in the launcher's own file


class ResumedRecord(TypedDict):
    """The long wait that this rank warned of is over."""

    kind: Literal["resumed"]
    time: float


class Mover(TypedDict):
    """A rank that left or joined an elastic job."""

    rank: int  # the last that it had, or the first
    host: str
    why: str  # it left, as in "was killed by SIGKILL"


class ChangeRecord(TypedDict):
    """One break in an elastic job's training. The driver writes these to `membership.jsonl`."""

    kind: Literal["change"]
    time: float  # the driver's Unix time when training stopped
    seconds: float | None  # until it went on, if it did
    step: int  # optimizer steps made by then
    ranks: int  # afterwards
    left: list[Mover]
    joined: list[Mover]


class SpanRecord(TypedDict):
    """One `trace` block."""

    kind: Literal["span"]
    name: str
    arg: Any
    time: float  # Unix time at its start
    duration_ms: float
    thread: str | int


class DroppedRecord(TypedDict):
    """How many records this process has left out so far, by reason."""

    kind: Literal["dropped"]
    counts: dict[str, int]
