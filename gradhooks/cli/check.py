"""`gradhooks check`: print a config as understood, or its errors."""

import json
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from gradhooks.config import Config, plugins, to_dict, writing
from gradhooks.config.layers import Layers, dotted
from gradhooks.config.schema import KEYS
from gradhooks.errors import ConfigError
from gradhooks.text import escaped


def check(
    file: Annotated[Path, typer.Argument(help="A TOML, YAML or JSON config.", readable=False)],
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key. Repeatable.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, in bytes and seconds.")] = False,
) -> None:
    """Print a config as gradhooks understands it, or its errors."""
    layers = Layers()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layers.add_file(file)
        for setting in settings or ():
            layers.add_setting(setting)
        config = layers.build()
    layers.require_plan()
    _import_plugins(layers, file.parent)
    for message in [str(warning.message) for warning in caught] + _without_effect(layers, config):
        print(f"warning: {escaped(message)}", file=sys.stderr)
    tables = to_dict(config)
    print(json.dumps(tables, indent=2) if as_json else writing.dumps(tables).rstrip())


def _import_plugins(layers: Layers, folder: Path) -> None:
    """A script finds modules beside itself. The nearest guesses here are the config's folder and this one."""
    for kind in ("strategy", "codec"):
        name = layers.given.get(f"{kind}.name")
        if name is None or name in plugins.BUILT_IN[kind]:
            continue
        sys.path += [str(folder.resolve()), str(Path.cwd())]
        try:
            plugins.resolve(kind, name)
        except ConfigError as error:
            raise ConfigError(f"{layers.source[f'{kind}.name']}: {error}") from None


def _without_effect(layers: Layers, config: Config) -> list[str]:
    """A message for each key that was changed from its default, and that nothing will read."""
    settings, defaults = dotted(to_dict(config)), dotted(to_dict(Config()))
    messages = []
    for key, mark in KEYS.items():
        warned_already = key == "strategy.groups" and "strategy.name" not in layers.given
        if mark.used_by is None or settings[key] == defaults[key] or warned_already:
            continue
        kind = key.partition(".")[0]
        name = settings[f"{kind}.name"]
        if kind == "strategy" and config.strategy.plan:
            if "plan" not in mark.used_by:
                messages.append(str(layers.error(key, "this has no effect while strategy.plan pins a plan.")))
        elif name in plugins.BUILT_IN[kind] and name not in mark.used_by:
            messages.append(str(layers.error(key, f'this has no effect while {kind}.name is "{name}".')))
    if config.optimizer.overlap and not config.optimizer.shard:
        messages.append(str(layers.error("optimizer.overlap", "this has no effect without optimizer.shard.")))
    return messages
