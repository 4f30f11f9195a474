"""What a rank says at the end of backward, and how two ranks' words merge into one.

Each field is annotated with its merge. Every rank ends the round with the merge of all reports, and decides
from that alone. A report names no rank unless one has failed or joined, and sets of parameters are bitmaps.
So its size depends neither on the number of ranks nor on how many parameters are unused.
"""

from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntEnum
from operator import and_, or_
from typing import Annotated, Any, NamedTuple

from gradhooks.comm.control import set_bits
from gradhooks.observe.findings.spikes import merge_jumps
from gradhooks.observe.nonfinite import merge_findings
from gradhooks.planning.planner import merge_loads

Bits = str
"""A set of parameter numbers, as a bitmap in base 64."""


def to_bits(numbers: Iterable[int], count: int) -> Bits:
    bitmap = bytearray(-(-count // 8))
    for number in numbers:
        bitmap[number >> 3] |= 1 << (number & 7)
    return b64encode(bitmap).decode()


def from_bits(bits: Bits) -> list[int]:
    return set_bits(int.from_bytes(b64decode(bits), "little")) if bits.strip("A=") else []


def _bitwise(operation: Callable[[int, int], int]) -> Callable[[Bits, Bits], Bits]:
    def merge(one: Bits, other: Bits) -> Bits:
        first, second = b64decode(one), b64decode(other)
        merged = operation(int.from_bytes(first), int.from_bytes(second))
        return b64encode(merged.to_bytes(len(first))).decode()

    return merge


def union(one: list[Any], other: list[Any]) -> list[Any]:
    return sorted({*one, *other})


def _intersection(one: list[int], other: list[int]) -> list[int]:
    return sorted({*one} & {*other})


def _largest_each(one: list[int], other: list[int]) -> list[int]:
    return list(map(max, one, other))


def _by_key(merge: Callable[[Any, Any], Any]) -> Callable[[dict[str, Any], dict[str, Any]], dict[str, Any]]:
    return lambda one, other: one | {k: merge(one[k], v) if k in one else v for k, v in other.items()}


def _lowest_if_any(one: list[Any], other: list[Any]) -> list[Any]:
    return min(one or other, other or one)


def _longest(one: list[int], other: list[int]) -> list[int]:
    return max(one, other, key=lambda each: (len(each), each))


def field_by_field(kind: type) -> Callable[[Sequence[Any], Sequence[Any]], list[Any]]:
    merges = [annotation.__metadata__[0] for annotation in kind.__annotations__.values()]
    return lambda one, other: [merge(a, b) for merge, a, b in zip(merges, one, other, strict=True)]


class Weighted(IntEnum):
    NO = 0
    YES = 1
    MIXED = 2
    """This backward is not, but it adds to what weighted ones have left."""


class ModuleReport(NamedTuple):
    """Of one wrapper. A list that merges by union holds the different values that the ranks gave."""

    absent: Annotated[Bits, _bitwise(and_)]
    """The slots that no rank had a gradient for."""
    unbucketed: Annotated[Bits, _bitwise(or_)]
    """The dense gradients that lie outside the buckets on some rank."""
    cut_off: Annotated[Bits, _bitwise(or_)]
    """The gradients that did not fit their compact hop on some rank. It is empty if the plan has none."""
    sparse: Annotated[dict[str, int], _by_key(max)]
    """For "number/dimensions" of a sparse gradient, the most entries that a rank has."""
    rows: Annotated[list[int], _largest_each]
    """For each large embedding, the most rows that a rank has taken."""
    missed: Annotated[list[str], union]
    """The split embeddings that came whole on some rank."""
    frozen: Annotated[list[int], union]
    buffers: Annotated[list[int], union]
    optimizer_steps: Annotated[list[int], union]
    weights: Annotated[list[int], union]
    load: Annotated[list[float] | None, merge_loads]
    origins: Annotated[list[int], union]
    weighted: Annotated[list[int], union]
    """Each a `Weighted`. A rank that has joined gives none."""
    checked: Annotated[int, min]
    """The step up to which every rank knows whether its gradients were finite."""
    nonfinite: Annotated[Mapping[str, Sequence[Any]], _by_key(merge_findings)]
    """By step, a `Finding` for each in which some were not."""
    jumps: Annotated[Mapping[str, Sequence[Any]], _by_key(merge_jumps)]
    """By step, a `Jump` for each in which some rank's norm was far above its recent range."""
    fetched: Annotated[Bits, _bitwise(or_)]
    """The scattered gradients that some rank has read whole since the last backward."""
    fetched_by: Annotated[list[str], _lowest_if_any]
    """A line of the script that did so."""
    begins_step: Annotated[int, max]
    """1 if this pass begins a new step on some rank, and 0 if it adds to the gradients of the last."""
    norm_orders: Annotated[list[float], union]
    """Those of the norms that were asked for, and were not at hand."""


class RankReport(NamedTuple):
    """Wrappers go by their numbers."""

    failed: Annotated[list[int], union]
    """The ranks on which backward raised."""
    failure: Annotated[list[Any], _lowest_if_any]
    """The lowest of them, and its message."""
    joined: Annotated[list[int], union]
    """The ranks that have run out of batches."""
    captured: Annotated[list[bool], union]
    order: Annotated[list[int], _longest]
    """In which some rank's backward reached the wrappers."""
    on_any: Annotated[list[int], union]
    on_all: Annotated[list[int], _intersection]
    """The wrappers that take part on any rank, and on all."""
    stale: Annotated[list[int], union]
    """Those whose module has changed on some rank."""
    copies: Annotated[list[int], union]
    """How many take part that have no number yet."""
    deleted_on_any: Annotated[list[int], union]
    deleted_on_all: Annotated[list[int], _intersection]
    modules: Annotated[dict[str, Sequence[Any]], _by_key(field_by_field(ModuleReport))]
    wanted: Annotated[list[str], union]
    """The keys of the published shares that some rank may still read."""
    pause: Annotated[bool, max] = False
    """Whether some rank has been told that ranks are to join or leave."""

    def module(self, number: int) -> ModuleReport:
        return ModuleReport(*self.modules[str(number)])


merge_reports = field_by_field(RankReport)
"""Takes and gives plain sequences, as JSON does."""
