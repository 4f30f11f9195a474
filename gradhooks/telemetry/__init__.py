"""Timings of each step, kept in memory and written to a run folder. docs/run-folder.md has the format."""

from gradhooks.telemetry.recorder import Recorder, emit_all, flush_all, record_ending_error, stop_writer

__all__ = ["Recorder", "emit_all", "flush_all", "record_ending_error", "stop_writer"]
