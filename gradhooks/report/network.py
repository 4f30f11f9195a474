"""How the planner's `Link` changes with the speed of the wire, the number of ranks and the codec."""

import math
from dataclasses import dataclass

from gradhooks.config import CodecConfig
from gradhooks.config.values import bits_per_second
from gradhooks.errors import ConfigError
from gradhooks.strategies.cost import Link

PAYLOAD_SHARE = 0.95
"""What TCP, IP and Ethernet leave of a line's rate."""
USUAL_LATENCY_MS = {"cpu": 0.4, "cuda": 0.03}
CODEC_MS_PER_MIB = {"none": 0.0, "bf16": 0.1, "fp16": 0.1, "int8": 0.45, "powersgd": 1.25}
"""One CPU core's time to encode and decode, from benchmarks/codec_speed.py. A GPU's is taken as nothing."""

_ITEM_SIZES = {"float16": 2, "bfloat16": 2, "float64": 8, "complex128": 8}


def parse_rate(text: str) -> float:
    if not (rate := bits_per_second(text)):
        raise ConfigError(f'--link: "{text[:60]}" is not a rate. Write it like 500mbit or 25gbit.')
    return rate


def ring_factor(ranks: int) -> float:
    """The bytes that each rank sends in an all-reduce, for each byte reduced."""
    return 2 * (ranks - 1) / ranks


@dataclass(frozen=True)
class Network:
    """A link apart from the number of ranks on it."""

    hop_ms: float
    bits_per_second: float
    cuda: bool

    @classmethod
    def behind(cls, link: Link, ranks: int, cuda: bool) -> "Network":
        """The network on which `ranks` ranks would see `link`."""
        rate = ring_factor(ranks) * 8000 / max(link.ms_per_byte, 1e-12) / PAYLOAD_SHARE
        return cls(link.latency_ms / _hops(ranks, cuda), rate, cuda)

    def link(self, ranks: int) -> Link:
        if ranks == 1:
            return Link(0.0, 0.0)
        ms_per_byte = ring_factor(ranks) * 8000 / (self.bits_per_second * PAYLOAD_SHARE)
        return Link(self.hop_ms * _hops(ranks, self.cuda), ms_per_byte)


def _hops(ranks: int, cuda: bool) -> float:
    """Relative to two ranks. On CPU each further peer adds a hop; NCCL switches to trees."""
    return math.log2(ranks) if cuda else ranks - 1


def sent_bytes(codec: CodecConfig, nbytes: int, dtype: str) -> float:
    """What a codec makes of one gradient. A plugin is taken to send it all."""
    values = max(nbytes, 0) / _ITEM_SIZES.get(dtype.removeprefix("torch."), 4)
    encoded = {
        "bf16": 2 * values,
        "fp16": 2 * values,
        "int8": values * (1 + 4 / codec.block_size),
        "powersgd": 4 * codec.rank * 3 * math.sqrt(values),  # shapes are not recorded: sides of 7 to 1
    }
    return min(nbytes, encoded.get(codec.name, nbytes))


def codec_ms(codec: CodecConfig, nbytes: float, cuda: bool) -> float:
    return 0.0 if cuda else CODEC_MS_PER_MIB.get(codec.name, 0.0) * nbytes / (1 << 20)
