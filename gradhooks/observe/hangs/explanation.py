"""From the ranks' positions to a warning in plain words."""

import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from gradhooks.errors import name_ranks
from gradhooks.observe.calls import GRADIENT_SYNC, Call
from gradhooks.observe.hangs.standstill import DEVICE, Position
from gradhooks.observe.loop_exits import JOIN_ADVICE, SAME_CALLS_ADVICE, has_left_the_loop

_Value = TypeVar("_Value")
_SHOWN_PLACES = 6


class _History(NamedTuple):
    """One rank's calls on one group."""

    total: int
    latest: list[Call]

    @property
    def oldest(self) -> int:
        return self.total - len(self.latest)

    def call(self, index: int) -> Call:
        return self.latest[index - self.oldest]


def explain(
    rank: int, world: int, waited: float, positions: Mapping[int, Position], is_store_silent: bool
) -> tuple[str, list[int]]:
    """Returns the warning, and the ranks at fault if some stand out."""
    lines = [f"rank {rank} has waited {waited:.0f} s {_wait(positions[rank])}. The job keeps waiting."]
    places = _ranks_by(
        {n: f"{_doing(each)} at {each.line}" for n, each in positions.items()}, _without_folders
    )
    lines += [f"{name_ranks(ranks).capitalize()}: {place}." for place, ranks in places[:_SHOWN_PLACES]]
    if others := [n for _, ranks in places[_SHOWN_PLACES:] for n in ranks]:
        lines.append(f"Somewhere else: {name_ranks(others)}.")
    silent = sorted(set(range(world)) - positions.keys())
    if is_store_silent:
        lines.append("The job's store does not answer, so its host is frozen, gone or cut off.")
        return "\n".join(lines), []
    if silent:
        lines.append(f"No answer from {name_ranks(silent)}: frozen, gone, cut off, or busy in another group.")
    for group, histories in _histories(positions):
        if difference := _difference(group, histories, positions):
            return "\n".join(lines + difference[0]), difference[1]
    absent = sorted(n for n, each in positions.items() if each.waits_in is None)
    if absent:
        lines.append(f"The ranks' calls agree so far, and {name_ranks(absent)} has yet to come.")
    elif not silent and len({each.waits_in for each in positions.values()}) == 1:
        lines.append("The ranks' calls agree, so a device or the link may be stuck, or just slow.")
    return "\n".join(lines), silent + absent


def _wait(position: Position) -> str:
    return f"for {DEVICE}" if position.waits_in == DEVICE else f"in {position.waits_in}"


def _doing(position: Position) -> str:
    return "in no collective," if position.waits_in is None else f"waiting {_wait(position)}"


def _histories(positions: Mapping[int, Position]) -> Iterator[tuple[str, dict[int, _History]]]:
    """For each group, those of its members that have answered. The largest group comes first."""
    members = {name: log[0] for each in positions.values() for name, log in each.groups.items()}
    for name, ranks in sorted(members.items(), key=lambda item: -len(item[1])):
        logs = {n: positions[n].groups.get(name, [ranks, 0, []]) for n in ranks if n in positions}
        histories = {n: _History(log[1], [Call(*call) for call in log[2]]) for n, log in logs.items()}
        yield "the default group" if name == "0" else f"the group of {name_ranks(ranks)}", histories


def _difference(
    group: str, histories: Mapping[int, _History], positions: Mapping[int, Position]
) -> tuple[list[str], list[int]] | None:
    """The first call whose kind or size differs between the ranks, or that a waiting rank has left out.

    The same call from different lines can be right, as with a barrier in each branch of an `if`. But it may
    also be where one rank got a call ahead, so the last such call is named as well.
    """
    shared = range(
        max(each.oldest for each in histories.values()), min(each.total for each in histories.values())
    )

    def at(index: int, key: Callable[[Call], Hashable]) -> list[tuple[Call, list[int]]]:
        return _ranks_by({n: each.call(index) for n, each in histories.items()}, key)

    index = next((index for index in shared if len(at(index, _kind)) > 1), None)
    if index is not None:
        sides = at(index, _kind)
        lines = [f"The ranks first differ at call {index + 1:,} on {group}: {_contrast(sides)}."]
        odd, advice = _odd_ones(sides), _advice(sides, positions)
    else:
        index = shared.stop
        ahead = {n: each.call(index) for n, each in histories.items() if each.oldest <= index < each.total}
        behind = [n for n, each in histories.items() if each.total == index]
        if not ahead or not all(positions[n].waits_in for n in behind):
            return None
        made = f"{_contrast(_ranks_by(ahead, _kind))}, but {name_ranks(behind)} did not"
        lines = [f"The ranks first differ at call {index + 1:,} on {group}: {made}."]
        odd, advice = sorted(ahead if len(ahead) < len(behind) else behind), SAME_CALLS_ADVICE
    for earlier in reversed(range(shared.start, index)):
        if len(sides := at(earlier, lambda call: _without_folders(call.site))) > 1:
            lines.append(
                f"Before that, their call {earlier + 1:,} came from different lines: {_contrast(sides)}."
            )
            break
    return [*lines, advice], odd


def _advice(sides: list[tuple[Call, list[int]]], positions: Mapping[int, Position]) -> str:
    training = [ranks[0] for call, ranks in sides if call.name == GRADIENT_SYNC]
    waiting = [ranks[0] for call, ranks in sides if call.name != GRADIENT_SYNC]
    if training and has_left_the_loop(positions[waiting[0]].stack, positions[training[0]].stack):
        return f"Rank {waiting[0]} has left the training loop. {JOIN_ADVICE}"
    return SAME_CALLS_ADVICE


def _odd_ones(sides: list[tuple[Call, list[int]]]) -> list[int]:
    """All ranks but the largest side's. If no side is the largest, no rank stands out."""
    if len(sides[0][1]) == len(sides[1][1]):
        return []
    return sorted(rank for _, ranks in sides[1:] for rank in ranks)


def _kind(call: Call) -> Hashable:
    return call.name, call.form


def _contrast(sides: list[tuple[Call, list[int]]]) -> str:
    described = (
        f"{name_ranks(ranks)} called {call.name}{f' ({call.form})' if call.form else ''} at {call.site}"
        for call, ranks in sides[:_SHOWN_PLACES]
    )
    return ", but ".join(described)


def _ranks_by(
    values: Mapping[int, _Value], key: Callable[[_Value], Hashable]
) -> list[tuple[_Value, list[int]]]:
    """One value for each key, with the ranks that have it. The commonest comes first."""
    sides: dict[Hashable, tuple[_Value, list[int]]] = {}
    for rank, value in sorted(values.items(), key=lambda item: item[0]):
        sides.setdefault(key(value), (value, []))[1].append(rank)
    return sorted(sides.values(), key=lambda side: -len(side[1]))


def _without_folders(text: str) -> str:
    """Each host may keep the script in a folder of its own."""
    return " ".join(map(os.path.basename, text.split(" ")))
