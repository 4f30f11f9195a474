"""Keep BBR from pacing connections that share one link.

BBR paces each connection at the share that it last had. A rank has two to each peer, so the link is half idle
whenever only one has a bucket to send.
"""

import socket
import struct
from contextlib import suppress

_NEAR_MICROSECONDS = 1000  # over a longer way packets get lost, and BBR copes better with that
_LEAST_ROUND_TRIP = struct.Struct("148xI")  # tcpi_min_rtt, in Linux's tcp_info
_UNPACED = (b"cubic", b"reno")  # Linux's default, and the one that every user may choose


def stop_pacing(connection: socket.socket) -> None:
    """Only under BBR, and only to a near peer."""
    if not connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr"):
        return
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LEAST_ROUND_TRIP.size)
    if _LEAST_ROUND_TRIP.unpack(info)[0] > _NEAR_MICROSECONDS:
        return
    for name in _UNPACED:
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, name)
            return
