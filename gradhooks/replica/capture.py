"""CUDA graphs. A captured step's copies and collectives are replayed with no host code around them.

So nothing in it is timed, checked or planned, and whatever it would need the host for is refused.
"""

from gradhooks.errors import UnsupportedError
from gradhooks.planning.planner import Stage
from gradhooks.replica.replica import Replica


def check_capturable(replica: Replica, joining: bool) -> None:
    if reason := _obstacle(replica, joining):
        raise UnsupportedError(f"this step cannot be captured in a CUDA graph: {reason}.")


def _obstacle(replica: Replica, joining: bool) -> str | None:
    if joining:
        return "inside join(), the ranks decide in each step who takes part"
    if replica.comm.waits.is_recoverable:
        return "the job is elastic, and a graph would keep the connections of ranks that have left"
    if replica.is_stale:
        return "the model has changed since the last step. Run two steps before capturing"
    reducer, codec = replica.reducer, replica.reducer.bucket_reducer.codec
    if any(channel.transports[0].name != "nccl" for channel in reducer.channels.values()):
        return "that needs NCCL, and every parameter on a GPU"
    if codec is not None and not codec.capturable:
        return f"the codec {codec.config.name} keeps state on the host. bf16 and fp16 do not"
    if reducer.planner.stage is Stage.LEARNING_ORDER or reducer.layout is not reducer.buffer.layout:
        return "the gradients have not yet reached their lasting places. Run two steps before capturing"
    return None
