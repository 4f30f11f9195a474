"""Named spans, and the tracers that receive them. Importing this does not import torch."""

from gradhooks.tracing.spans import Tracer, add_tracer, trace
from gradhooks.tracing.tracers import NvtxTracer, ProfilerTracer, TelemetryTracer

__all__ = ["NvtxTracer", "ProfilerTracer", "TelemetryTracer", "Tracer", "add_tracer", "trace"]
