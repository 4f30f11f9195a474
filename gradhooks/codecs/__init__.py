"""Codecs reduce a bucket in fewer bytes, at some loss. None is on by default."""

from gradhooks.codecs.base import Codec, Payload
from gradhooks.codecs.cast import Bf16, Fp16
from gradhooks.codecs.int8 import Int8
from gradhooks.codecs.powersgd import PowerSGD
from gradhooks.config import CodecConfig, plugins

__all__ = ["Codec", "Payload", "create"]

_BUILT_IN: dict[str, type[Codec]] = {"bf16": Bf16, "fp16": Fp16, "int8": Int8, "powersgd": PowerSGD}


def create(config: CodecConfig) -> Codec | None:
    """The codec that the config names, or None for "none"."""
    if config.name == "none":
        return None
    return (_BUILT_IN.get(config.name) or plugins.resolve("codec", config.name))(config)
