"""Which gradients to send by the compact hop. This is only a guess: every step checks it, and repairs it.

A gradient's largest magnitude is one of its own values, and is not zero unless all of them are. If the
gradient is truly float32, that value is almost never a 16-bit one. So a few such values tell the two apart.
"""

import math
import struct
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from gradhooks.config.schema import Config
from gradhooks.plan import COMPACT_DTYPES
from gradhooks.strategies import Link, ParameterInfo
from gradhooks.strategies.cost import compact_share

_LARGEST_FLOAT16 = 65504
_CREDIT = 4.0  # the repairs that a gradient may need beyond those that its savings have paid for
_NOTABLE = 0.01  # of the 16-bit bytes. Repairing less is not worth a new plan
_FIRST_PARDON = 200  # steps


def may_compact(config: Config) -> bool:
    return config.strategy.compact and config.codec.name == "none"


def holds(dtype: str, value: float) -> bool:
    """Whether this float32 value is exactly one of that 16-bit dtype."""
    if dtype == "bfloat16":
        return struct.pack("<f", value)[:2] == bytes(2)
    return abs(value) <= _LARGEST_FLOAT16 and struct.unpack("e", struct.pack("e", value))[0] == value


def evidence(steps: Iterable[tuple[Mapping[str, float], bool]], names: Sequence[str]) -> dict[str, str]:
    """One rank's, as bitmaps over `names`: those that were "seen", and those that each dtype cannot hold.

    Each step gives its gradients' largest magnitudes, and says whether they are sums over several backwards.
    """
    bitmaps, places = dict.fromkeys(("seen", *COMPACT_DTYPES), 0), {n: i for i, n in enumerate(names)}
    for largest, is_accumulated in steps:
        for name, value in largest.items():
            if value and math.isfinite(value) and name in places:
                misfits = (dtype for dtype in COMPACT_DTYPES if is_accumulated or not holds(dtype, value))
                for key in ("seen", *misfits):
                    bitmaps[key] |= 1 << places[name]
    return {key: f"{bitmap:x}" for key, bitmap in bitmaps.items()}


class Guess(NamedTuple):
    dtype: str
    names: frozenset[str]  # the gradients that it holds. Of a tied embedding, this means the dense part

    def repaired_bytes(self, parameters: Iterable[ParameterInfo]) -> int:
        """Of those that are marked compact and do not fit, and so need a repair in every step."""
        return sum(p.nbytes for p in parameters if p.compact and p.name not in self.names)


def guess(everyone: Sequence[Mapping[str, str]], sizes: Mapping[str, int]) -> Guess:
    """From all ranks' evidence about `sizes`, which has the float32 gradients in the bitmaps' order.

    A gradient that has been zero or missing, such as an idle expert's, is taken to be like most others.
    """

    def named(key: str) -> set[str]:
        bitmap = 0
        for each in everyone:
            bitmap |= int(each[key], 16)
        return {name for place, name in enumerate(sizes) if bitmap >> place & 1}

    def weight(names: Iterable[str]) -> int:
        return sum(map(sizes.__getitem__, names))

    # A large bfloat16 value is usually a float16 one as well, and so is the sum of a few. But a gradient in
    # float16 seldom passes for bfloat16, so a fifth of the gradients is enough to settle on that.
    seen, beyond_bfloat16 = named("seen"), named("bfloat16")
    only_float16 = beyond_bfloat16 - named("float16")
    dtype = "float16" if len(only_float16) > 4 * len(seen - beyond_bfloat16) else "bfloat16"
    wide = named(dtype)
    return Guess(dtype, frozenset((seen if 2 * weight(wide) > weight(seen) else sizes.keys()) - wide))


def mark_compact(parameters: Sequence[ParameterInfo], guessed: Guess, link: Link) -> list[ParameterInfo]:
    """`parameters`, with the runs of neighbours that gain by the hop marked.

    A bucket is a run of neighbours in memory. So a small float32 gradient among 16-bit ones, such as a
    norm's, goes with them and is repaired in every step, which costs less than two more buckets would.
    """
    share, start_up = compact_share(link.ranks, link.scatters), 2 * (link.latency_ms + link.host_ms)

    def may_join(parameter: ParameterInfo) -> bool:
        is_small = parameter.nbytes * share * link.ms_per_byte < start_up
        return parameter.dtype == "float32" and (is_small or parameter.name in guessed.names)

    marked: list[ParameterInfo] = []
    for joined, group in groupby(parameters, may_join):
        run = list(group)
        saved = sum(p.nbytes * (1 - share if p.name in guessed.names else -share) for p in run)
        marked += [replace(p, compact=guessed.dtype) for p in run] if joined and saved > 0 else run
    return marked


class Repairs:
    """Keeps account of the gradients that were guessed to be 16-bit, and yet had something cut off."""

    def __init__(self, ranks: int) -> None:
        self.refuted: set[str] = set()  # their repairs have cost more than the hop has saved
        self.pardon_after = _FIRST_PARDON // 2
        self._saving = 1 - compact_share(ranks)
        self.expect({})

    def expect(self, sizes: Mapping[str, int]) -> None:
        """These gradients are now guessed to fit."""
        self._sizes, self._notable_bytes = sizes, _NOTABLE * sum(sizes.values())
        self._debts: dict[str, float] = {}

    def add_step(self, cut_off: Collection[str]) -> list[str]:
        """Returns the gradients that this step has refuted, the largest first."""
        repaired = self._sizes.keys() & cut_off
        debts = {n: self._debts.get(n, 0) + (n in repaired) - self._saving for n in {*self._debts, *repaired}}
        self._debts = {name: min(debt, 2 * _CREDIT) for name, debt in debts.items() if debt > 0}
        if (
            sum(self._sizes[name] for name, debt in self._debts.items() if debt > _CREDIT)
            <= self._notable_bytes
        ):
            return []
        # Those that are nearly as deep in debt would only start the planning again a few steps later.
        refuted = [name for name, debt in self._debts.items() if debt > _CREDIT / 2]
        refuted.sort(key=lambda name: (-self._sizes[name], name))
        self.pardon_after *= 1 if self.refuted else 2
        self.refuted.update(refuted)
        self.expect({})
        return refuted
