"""What warnings and faults put on the terminal."""

import time

import torch
from torch import nn

import gradhooks
from gradhooks.telemetry.events import report
from tests.ranks import Ranks

NAME, SHOWN = "a\x1b[2J\r\x07", r"a\x1b[2J\r\x07"


def test_a_report_keeps_its_lines_and_escapes_other_control_characters(caplog):
    report("warning", f"first {NAME}\nsecond")
    assert caplog.messages == [f"gradhooks: first {SHOWN}\nsecond"]


def _stall(rank, world):
    net = nn.Sequential()
    net.add_module(NAME, nn.Linear(2, 2))
    model = gradhooks.DataParallel(net, config={"watchdog": {"warn_after": 0.5, "abort_after": 4}})
    model(torch.ones(2)).sum().backward()
    if rank == 1:
        time.sleep(60)
    model(torch.ones(2)).sum().backward()


def test_the_watchdog_shows_a_parameters_name_with_escapes():
    with Ranks(2) as ranks:
        waiter = ranks.outcomes(_stall, ignore=[1])[0]
    assert waiter.error.startswith("StallError") and f"{SHOWN}.weight" in waiter.error
    assert f"{SHOWN}.weight" in waiter.output and "\x1b" not in waiter.output + waiter.error
