"""`_get_ddp_logging_data()`: DDP's keys, filled from gradhooks' own plan and telemetry."""

import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from gradhooks.plan import Plan
from gradhooks.replica.replica import Replica
from gradhooks.telemetry.records import StepRecord

_ALWAYS_SAMPLED = 10
_C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.float16: "c10::Half",
    torch.bfloat16: "c10::BFloat16",
}
_ENVIRONMENT = {
    "": ["MASTER_PORT", "MASTER_ADDR", "TORCH_DISTRIBUTED_DEBUG", "CUDA_VISIBLE_DEVICES"],
    "gloo": ["GLOO_SOCKET_IFNAME", "GLOO_DEVICE_TRANSPORT"],
    "nccl": ["NCCL_SOCKET_IFNAME", "NCCL_DEBUG", "NCCL_NTHREADS", "NCCL_IB_TIMEOUT"],
}


class LoggingData:
    """As in DDP, a step shows once the next has begun: each of the first ten, then every `sample_rate`th."""

    def __init__(self) -> None:
        self.sample_rate = 100
        self.noted: dict[str, Any] = {}  # what the user has done
        self._previous: StepRecord | None = None
        self._latest: dict[str, int] = {}
        self._totals: dict[str, int] = {}
        self._samples = 0

    def note_error(self, error: Exception) -> Exception:
        self.noted.update(has_error=1, error=str(error))
        return error

    def add(self, record: StepRecord) -> None:
        previous, self._previous, step = self._previous, record, record["step"]
        if previous is None or not (step <= _ALWAYS_SAMPLED or step % self.sample_rate == 0):
            return
        durations, moments = _in_nanoseconds(previous)
        self._samples += 1
        self._totals = {key: self._totals.get(key, 0) + value for key, value in durations.items()}
        averages = {f"avg_{key}": total // self._samples for key, total in self._totals.items()}
        self._latest = {"iteration": step, **durations, **moments, **averages}

    def describe(self, wrapper: Any, replica: Replica) -> dict[str, Any]:
        backend = dist.get_backend(wrapper.process_group)
        parameters, names, planner = (
            replica.reducer.parameters,
            replica.reducer.names,
            replica.reducer.planner,
        )
        data = {
            "world_size": replica.comm.world,
            "rank": replica.comm.rank,
            "iteration": 0,
            "module_name": type(wrapper.module).__name__,
            "backend_name": backend,
            "device_ids": _listed(wrapper.device_ids or ()),
            "output_device": -1 if wrapper.output_device is None else wrapper.output_device,
            "broadcast_buffers": int(wrapper.broadcast_buffers),
            "bucket_cap_bytes": wrapper._gradhooks.requested_bucket_bytes,
            "find_unused_parameters": int(wrapper.find_unused_parameters),
            "gradient_as_bucket_view": int(wrapper.gradient_as_bucket_view),
            "static_graph": int(wrapper.static_graph),
            "has_sync_bn": int(any(isinstance(part, torch.nn.SyncBatchNorm) for part in wrapper.modules())),
            "dtypes": _listed(sorted({_C_TYPES.get(p.dtype, str(p.dtype)) for p in parameters})),
            "num_parameter_tensors": len(parameters),
            "total_parameter_size_bytes": sum(parameter.nbytes for parameter in parameters),
            **{
                name.lower(): os.environ.get(name, "N/A")
                for key in ("", backend)
                for name in _ENVIRONMENT.get(key, ())
            },
            **_plan_data(planner.plan, names, [each.name for each in planner.parameters], replica.steps > 0),
            **self._latest,
        }
        if backend == "gloo":
            data["gloo_num_threads"] = 2 * len(os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
        if replica.comm_hook is not None:
            data["comm_hook"] = replica.comm_hook.name
        return data | self.noted


def _plan_data(plan: Plan, names: Sequence[str], order: Sequence[str], rebuilt: bool) -> dict[str, Any]:
    sizes = _listed([bucket.nbytes for bucket in plan.buckets])
    if not rebuilt:
        return {"bucket_sizes": sizes}
    numbers = {name: str(number) for number, name in enumerate(names)}
    return {
        "bucket_sizes": sizes,
        "has_rebuilt_buckets": 1,
        "rebuilt_bucket_sizes": sizes,
        "prev_iteration_grad_ready_order_indices": _listed([numbers[name] for name in order]),
        "rebuilt_per_bucket_param_indices": _listed(
            [" ".join(map(numbers.__getitem__, b.names)) for b in plan.buckets]
        ),
    }


def _in_nanoseconds(record: StepRecord) -> tuple[dict[str, int], dict[str, int]]:
    """Communication starts, as in DDP, when the first bucket is ready."""
    first_bucket = min([bucket["ready"] for bucket in record["buckets"]] + [record["backward_end"]])
    durations = {
        "forward_compute_time": record["forward_end"] - record["forward_start"],
        "backward_compute_time": record["backward_end"] - record["backward_start"],
        "backward_comm_time": record["end"] - first_bucket,
        "backward_compute_comm_overlap_time": record["backward_end"] - first_bucket,
    }
    moments = {
        "forward_compute_time_start": record["forward_start"],
        "backward_compute_time_start": record["backward_start"],
        "backward_compute_time_end": record["backward_end"],
        "backward_comm_time_start": first_bucket,
        "backward_comm_time_end": record["end"],
    }
    origin = int(record["time"] * 1e9)
    return {k: int(ms * 1e6) for k, ms in durations.items()}, {
        k: origin + int(ms * 1e6) for k, ms in moments.items()
    }


def _listed(values: Sequence[object]) -> str:
    return ", ".join(map(str, values))
