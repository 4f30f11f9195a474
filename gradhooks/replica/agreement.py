"""Check that the ranks hold the same model and config, and name the first difference."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

from gradhooks.comm.control import ControlPlane, describe_error, rebuild_error
from gradhooks.config import first_difference
from gradhooks.errors import Members, MismatchError


def agree(control: ControlPlane, describe: Callable[[], dict[str, Any]]) -> None:
    """Collective. Raises on every rank if the descriptions differ, or if `describe` raises on any."""
    try:
        mine, cause = describe(), None
    except Exception as error:
        mine, cause = {"error": describe_error(error)}, error
    everyone = control.all_gather_object("wrapping a model", mine)
    if cause is not None:
        raise cause
    for rank, theirs in enumerate(everyone):
        if "error" in theirs:
            raise rebuild_error(theirs["error"], f"on {control.members.name(rank)}: ")
    if any(theirs != everyone[0] for theirs in everyone):
        _raise_difference(control.members, everyone)


def _raise_difference(members: Members, everyone: Sequence[dict[str, Any]]) -> None:
    for theirs in everyone:
        if difference := first_difference(everyone[0]["config"], theirs["config"]):
            values = [_look_up(each["config"], difference[0]) for each in everyone]
            text = f"{difference[0]} is {members.contrast(values)}"
            raise MismatchError(f"ranks have different configs: {text}")
    for option in everyone[0]["options"]:
        values = [theirs["options"][option] for theirs in everyone]
        if any(value != values[0] for value in values):
            text = f"{option} is {members.contrast(values)}"
            raise MismatchError(f"ranks wrap their models differently: {text}")
    for kind in ("parameter", "buffer"):
        _compare_tensors(members, kind, [theirs[kind] for theirs in everyone])


def _compare_tensors(members: Members, kind: str, lists: Sequence[list[list[str]]]) -> None:
    tables = [dict(pairs) for pairs in lists]
    for position, row in enumerate(zip_longest(*lists)):
        if all(entry == row[0] for entry in row):
            continue
        for name in (entry[0] for entry in row if entry):
            forms = [table.get(name, "absent") for table in tables]
            if len(set(forms)) > 1:
                text = f"the {kind} {name!r} is {members.contrast(forms)}"
                raise MismatchError(f"ranks have different models: {text}")
        names = members.contrast([repr(entry[0]) for entry in row])
        raise MismatchError(f"ranks have different models: {kind} number {position} is {names}")


def _look_up(config: Any, key: str) -> str:
    for part in key.split("."):
        config = config.get(part) if isinstance(config, dict) else None
    return repr(config)
