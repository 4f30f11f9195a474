"""Strategies that need no measurements."""

from collections.abc import Callable, Hashable, Sequence
from fnmatch import fnmatchcase

from gradhooks.errors import ConfigError
from gradhooks.strategies.base import ParameterInfo, Strategy
from gradhooks.strategies.cost import Link


def _by_key(parameters: Sequence[ParameterInfo], key: Callable[[ParameterInfo], Hashable]) -> list[list[str]]:
    """One bucket for each key, in the order that they fill up."""
    buckets: dict[Hashable, list[str]] = {}
    for parameter in parameters:
        label = key(parameter)
        names = buckets[label] = buckets.pop(label, [])
        names.append(parameter.name)
    return list(buckets.values())


class Size(Strategy):
    """Close a bucket before it would pass `bucket_size`. A larger parameter travels alone."""

    def buckets(self, parameters: Sequence[ParameterInfo], link: Link | None) -> list[list[str]]:
        filling: dict[tuple[str, str], tuple[int, int]] = {}  # dtype and device -> bucket number, bytes

        def number(parameter: ParameterInfo) -> Hashable:
            if parameter.split:
                return parameter.name
            kind = parameter.dtype, parameter.device
            count, nbytes = filling.get(kind, (0, 0))
            if nbytes and self._is_full(nbytes, parameter.nbytes):
                count, nbytes = count + 1, 0
            filling[kind] = count, nbytes + parameter.nbytes
            return kind, count

        return _by_key(parameters, number)

    def _is_full(self, nbytes: int, next_bytes: int) -> bool:
        return nbytes + next_bytes > self.config.bucket_size


class PerParameter(Strategy):
    def buckets(self, parameters: Sequence[ParameterInfo], link: Link | None) -> list[list[str]]:
        return [[parameter.name] for parameter in parameters]


class Single(Strategy):
    def buckets(self, parameters: Sequence[ParameterInfo], link: Link | None) -> list[list[str]]:
        return [[parameter.name for parameter in parameters]]


class Layer(Strategy):
    """One bucket for each module, or for each name prefix of `depth` parts."""

    def buckets(self, parameters: Sequence[ParameterInfo], link: Link | None) -> list[list[str]]:
        return _by_key(parameters, lambda p: tuple(p.name.split(".")[:-1][: self.config.depth or None]))


class Groups(Strategy):
    """One bucket for each list of name patterns, and one for whatever is left."""

    def buckets(self, parameters: Sequence[ParameterInfo], link: Link | None) -> list[list[str]]:
        def group(parameter: ParameterInfo) -> int:
            for index, patterns in enumerate(self.config.groups):
                if any(_matches(parameter.name, pattern) for pattern in patterns):
                    return index
            return -1

        if parameters and all(group(parameter) < 0 for parameter in parameters):
            raise ConfigError(
                "strategy.groups: no pattern matches a trainable parameter. "
                f"Names look like {parameters[0].name!r}, with no 'module.' in front."
            )
        return _by_key(parameters, group)


def _matches(name: str, pattern: str) -> bool:
    """A pattern covers the parameters that it names, and those inside the modules that it names."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
