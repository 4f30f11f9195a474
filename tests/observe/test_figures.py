"""How often the mean gradient's norm is sampled."""

from types import SimpleNamespace

import pytest
import torch

from gradhooks.comm.cpu.threads import HostClock
from gradhooks.observe import figures


class Device(HostClock):
    """Any work on it takes the same given time."""

    def __init__(self, ms):
        self.ms = ms

    def elapsed_ms(self, start, ends):
        return [self.ms for _ in ends]


@pytest.mark.parametrize(("device_ms", "host_ms", "stride"), [(1.9, 0, 1), (9.9, 0, 5), (1.9, 15.9, 8)])
def test_the_norm_is_sampled_by_what_it_really_costs(monkeypatch, device_ms, host_ms, stride):
    """Each step takes a second, so the norm may take 2 ms of it."""
    clocks = SimpleNamespace(monotonic=lambda: -1.0, thread_time=lambda: host_ms / 1000)
    monkeypatch.setattr(figures, "time", clocks)
    samples, grads = [], {"weight": torch.ones(1 << 20)}
    sampler = figures.MeanNorm(Device(device_ms), samples.append)
    for step in range(40):
        clocks.monotonic = lambda step=step: float(step)
        if sampler.is_due(step):
            sampler.measure(step, grads, None, began=0.0)
        sampler.read()
    assert samples[-1]["step"] - samples[-2]["step"] == stride
    assert {each["grad_norm"] for each in samples} == {1024.0}
