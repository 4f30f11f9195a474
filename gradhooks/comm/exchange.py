"""One round on the wire: every rank ends with the merge of all ranks' messages, in log2(world) hops.

In hop k a rank sends what it has merged so far to the rank 2**k above it, and hears from the one 2**k below.
Some messages arrive twice that way, so merging one again must change nothing. If the world is a power of two,
ranks swap in pairs instead, which takes half as many connections.
"""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gradhooks.comm.sockets import Mesh

_LENGTH = struct.Struct("!Q")


def hops(rank: int, world: int) -> list[tuple[int, int]]:
    """For each hop, the rank to send to and the rank to hear from."""
    distances = [1 << hop for hop in range((world - 1).bit_length())]
    if world.bit_count() == 1:
        return [(rank ^ distance, rank ^ distance) for distance in distances]
    return [((rank + distance) % world, (rank - distance) % world) for distance in distances]


@dataclass
class Traffic:
    """What this rank has done on the control plane so far."""

    rounds: int = 0
    hops: int = 0
    sent_bytes: int = 0
    backward_after: int = -1  # how many rounds it had entered when its latest backward began
    issued_before: int = 0  # the script's own collectives, when the ranks last met in a round


class Exchange:
    def __init__(
        self,
        mesh: Mesh,
        route: list[tuple[int, int]],
        message: bytes,
        merge: Callable[[bytes, bytes], bytes],
        traffic: Traffic,
    ) -> None:
        self.message = message  # the merge so far
        self._mesh, self._merge, self._traffic = mesh, merge, traffic
        self._reads = self._run(route)
        traffic.rounds += 1
        self._flush = next(self._reads, None)

    def done(self, seconds: float) -> bool:
        """Go on until the round is over, or a peer has been silent for that long."""
        while self._flush is not None:
            if not self._mesh.advance(seconds, self._flush):
                return False
            self._flush = next(self._reads, None)
        return True

    def _run(self, route: list[tuple[int, int]]) -> Iterator[bool]:
        """Pauses for each read, and says whether this rank's own bytes must have left as well."""
        for target, source in route:
            framed = _LENGTH.pack(len(self.message)) + self.message
            self._mesh.peers[target].send(memoryview(framed))
            self._traffic.hops += 1
            self._traffic.sent_bytes += len(framed)
            self._mesh.peers[source].expect(memoryview(head := bytearray(_LENGTH.size)))
            yield False
            self._mesh.peers[source].expect(memoryview(theirs := bytearray(_LENGTH.unpack(head)[0])))
            yield True
            if theirs != self.message:
                self.message = self._merge(self.message, bytes(theirs))
