"""Lays sources of settings over one another, key by key, and checks the result as a whole."""

import dataclasses
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gradhooks.config import files, values
from gradhooks.config.keys import ConfigWarning, flatten, holds_options
from gradhooks.config.schema import KEYS, SECTIONS, Config, StrategyConfig, WatchdogConfig
from gradhooks.errors import ConfigError
from gradhooks.plan import Plan

ENVIRONMENT_VARIABLE = "GRADHOOKS_CONFIG"


class Layers:
    """The keys given so far, and where each came from. A later source wins."""

    def __init__(self) -> None:
        self.given: dict[str, Any] = {}
        self.source: dict[str, str] = {}

    def add(self, data: Any, source: str, folder: Path | None = None) -> None:
        """A relative input file is looked for in `folder`, or else in the working directory."""
        flat = flatten(data, source)
        for key, path in _input_files(flat).items():
            flat[key] = os.path.abspath(os.path.join(folder or "", path))
        self.update(flat, source)

    def update(self, flat: Mapping[str, Any], source: str) -> None:
        """Dotted keys whose values have been parsed already."""
        for key, value in flat.items():
            self.given[key] = self.given.get(key, {}) | value if holds_options(key) else value
            self.source[key] = source

    def add_config(self, config: Config) -> None:
        self.add(_with_size_unit(dotted(to_dict(config))), "config")

    def add_file(self, path: str | os.PathLike[str]) -> None:
        file = Path(os.path.expanduser(path))
        self.add(files.read(file), str(file), file.parent)

    def add_environment(self) -> None:
        if path := os.environ.get(ENVIRONMENT_VARIABLE):
            try:
                self.add_file(path)
            except ConfigError as error:
                raise ConfigError(f"{error}\n({ENVIRONMENT_VARIABLE} names this file.)") from None

    def add_setting(self, setting: str) -> None:
        """One `--set key=value`."""
        key, equals, text = setting.partition("=")
        if not equals or not key.strip():
            raise ConfigError(f"--set {setting}: write key=value, such as strategy.name=size.")
        self.add({key: _setting_value(key, text.strip())}, "--set")

    def error(self, key: str, reason: str) -> ConfigError:
        return ConfigError(f"{self.source[key]}: {key}: {reason}")

    def build(self) -> Config:
        """The config, with defaults for the keys not given. Keys that contradict each other raise."""
        tables, defaults = nest(self.given), Config()
        for name in SECTIONS.keys() & tables.keys():
            tables[name] = dataclasses.replace(getattr(defaults, name), **tables[name])
        config = Config(**tables)
        self._check_groups(config.strategy)
        return dataclasses.replace(config, watchdog=self._ordered(config.watchdog))

    def _check_groups(self, strategy: StrategyConfig) -> None:
        if strategy.name == "groups" and not strategy.groups and not strategy.plan:
            example = '[["head.*"], ["*.bias"]]'
            raise self.error("strategy.name", f'"groups" needs patterns in strategy.groups, like {example}.')
        if strategy.groups and "strategy.name" not in self.given:
            message = self.error("strategy.groups", 'this has no effect without strategy.name = "groups".')
            warnings.warn(str(message), ConfigWarning, stacklevel=3)

    def _ordered(self, watchdog: WatchdogConfig) -> WatchdogConfig:
        """The warning must come first. If only the abort was set, the warning follows it down."""
        warn, abort = watchdog.warn_after, watchdog.abort_after
        if "watchdog.warn_after" not in self.given and abort <= warn:
            return dataclasses.replace(watchdog, warn_after=abort / 2)
        if abort < warn < math.inf:
            raise self.error(
                "watchdog.warn_after",
                f"{values.format_duration(warn)} is later than watchdog.abort_after "
                f"({values.format_duration(abort)}), so the job would end with no warning. "
                "Lower warn_after or raise abort_after.",
            )
        return watchdog

    def as_json(self) -> dict[str, Any]:
        """Only the keys given, in sections."""
        return _as_json(nest(_with_size_unit(self.given)))

    def require_plan(self) -> None:
        """Raise unless each input file exists, and a pinned plan can be read."""
        for key, path in _input_files(self.given).items():
            if not os.path.isfile(path):
                raise self.error(key, f"there is no file {path}.")
        if plan := self.given.get("strategy.plan"):
            try:
                Plan.load(plan)
            except ConfigError as error:
                raise self.error("strategy.plan", str(error)) from None


def load(
    config: Config | Mapping[str, Any] | str | os.PathLike[str] | None = None,
    *,
    defaults: Mapping[str, Any] | None = None,
) -> Config:
    """`config` over the file that GRADHOOKS_CONFIG names over `defaults`. A `Config` sets every key."""
    layers = Layers()
    if isinstance(config, Config):
        layers.add_config(config)
        return layers.build()
    layers.add(defaults, "DataParallel's arguments")
    layers.add_environment()
    if isinstance(config, str | os.PathLike):
        layers.add_file(config)
    else:
        layers.add(config, "config")
    return layers.build()


def combine(path: str | os.PathLike[str] | None, settings: Sequence[str]) -> dict[str, Any]:
    """`--config` and `--set`, checked and merged into JSON data that holds only the keys given.

    With no `path`, the settings go over the file that GRADHOOKS_CONFIG names, if there is one.
    """
    layers = Layers()
    if path is None:
        layers.add_environment()
    else:
        layers.add_file(path)
    for setting in settings:
        layers.add_setting(setting)
    layers.build()
    layers.require_plan()
    return layers.as_json()


def to_dict(config: Config) -> dict[str, Any]:
    """Every key as JSON data, which `load` takes back. Sizes are bytes; durations are seconds or "never"."""
    return _as_json(dataclasses.asdict(config))


def first_difference(a: Mapping[str, Any], b: Mapping[str, Any]) -> tuple[str, Any, Any] | None:
    """The first dotted key on which two results of `to_dict` differ, and both values.

    Ranks may differ in telemetry, and in where they keep a pinned plan, so those do not count.
    """
    ours, theirs = dotted(a), dotted(b)
    on_both = _input_files(ours).keys() & _input_files(theirs).keys()
    for key in ours | theirs:
        section = SECTIONS.get(key.partition(".")[0])
        if ours.get(key) != theirs.get(key) and key not in on_both and not (section and section.per_rank):
            return key, ours.get(key), theirs.get(key)
    return None


def dotted(tables: Mapping[str, Any]) -> dict[str, Any]:
    """`{"codec": {"name": x}}` as `{"codec.name": x}`."""
    flat: dict[str, Any] = {}
    for name, value in tables.items():
        is_section = name in SECTIONS and isinstance(value, Mapping)
        flat |= {f"{name}.{key}": item for key, item in value.items()} if is_section else {name: value}
    return flat


def _input_files(flat: Mapping[str, Any]) -> dict[str, str]:
    return {key: flat[key] for key, mark in KEYS.items() if mark.input_file and flat.get(key)}


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `dotted`."""
    tables: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        (tables.setdefault(section, {}) if section else tables)[name] = value
    return tables


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return "never" if isinstance(value, float) and value == math.inf else value


def _with_size_unit(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Give a tiny size its unit, so that reading it again does not repeat the warning."""
    sizes = [key for key, mark in KEYS.items() if mark.read is values.size]
    return {**flat} | {key: f"{flat[key]} B" for key in sizes if flat.get(key) in range(1, 1024)}


def _setting_value(key: str, text: str) -> Any:
    """Most keys parse text themselves. Lists, tables and a plugin's options are read as YAML."""
    if text.startswith(("[", "{", '"', "'")) or ".options." in key.lower():
        from gradhooks.config.yaml_text import parse_yaml

        try:
            return parse_yaml(text)
        except ValueError as error:
            if text.startswith(("[", "{")):
                raise ConfigError(f"--set: {key}: {error}") from None
    return text
