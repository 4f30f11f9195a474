"""What the processes of `scripts/train.py` did, the weights that they must end with, and a quick driver."""

import json
import os
import socket
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from gradhooks import elastic
from gradhooks.elastic.coordinator import Coordinator
from gradhooks.elastic.roster import Roster
from tests.elastic.scripts import train
from tests.launch.jobs import until
from tests.ranks import CONTEXT, gpu_env

TRAIN = train.__file__
SEEDS = range(*map(int, os.environ.get("CHAOS_SEEDS", "0:2").split(":")))


def undisturbed(epochs, overflows=False, norm=None):
    """The oracle: one process, with whole batches and no wrapper."""
    torch.manual_seed(0)
    net, optimizer, schedule = train.make_model("cpu", norm=norm)
    for batch in elastic.BatchSampler(train.SIZE, train.BATCH, epochs, seed=3, drop_last=norm):
        _, x, y = train.make_data()[batch]
        optimizer.zero_grad()
        if not (overflows and train.OVERFLOWS in batch):
            torch.nn.functional.mse_loss(net(x), y).backward()
        optimizer.step()
        schedule.step()
    return net.state_dict()


def undisturbed_with_validation(epochs):
    """The oracle of `--validate`. Returns the weights, each epoch's metric and the last learning rate."""
    torch.manual_seed(0)
    net, optimizer, schedule = train.make_model("cpu")
    epoch_schedule, data, metrics = train.make_epoch_schedule(optimizer), train.make_data(), []
    for batch in list(elastic.BatchSampler(train.SIZE, train.BATCH, epochs, seed=3)):
        _, x, y = data[batch]
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(net(x), y).backward()
        optimizer.step()
        schedule.step()
        if len(batch) < train.BATCH:  # the epoch's last
            with torch.no_grad():
                net[0].bias.mul_(train.SHRINK)
                _, x, y = data[: train.HELD_OUT]
                metrics.append(torch.nn.functional.mse_loss(net(x), y).item())
            epoch_schedule.step()
    return net.state_dict(), metrics, optimizer.param_groups[0]["lr"]


class Logs:
    def __init__(self, folder):
        self.folder, self._events, self._offsets = Path(folder), [], {}

    def __call__(self, event, **fields):
        """The events of that kind which have these fields, oldest first."""
        for path in self.folder.glob("*.log"):
            with path.open("rb") as file:
                file.seek(self._offsets.get(path, 0))
                *lines, torn = file.read().split(b"\n")
                self._offsets[path] = file.tell() - len(torn)
            self._events += map(json.loads, lines)
        wanted = fields.items()
        return sorted(
            (e for e in self._events if e["event"] == event and wanted <= e.items()), key=lambda e: e["time"]
        )

    def hold(self):
        """Until `release`, the loop is slow, and does not end. Call it before the job starts."""
        (self.folder / "hold").touch()
        (self.folder / "held").touch()

    def release(self):
        (self.folder / "hold").unlink()

    def await_step(self, world, alive=lambda: True):
        """Until that many ranks make a step."""
        since = time.time()
        until(lambda: not alive() or any(e["time"] > since for e in self("steps", world=world)))
        assert alive()

    def assert_alike(self):
        """Returns the weights."""
        first, *others = [
            _weights(torch.load(self.folder / f"weights-{end['name']}.pt")) for end in self("ends")
        ]
        for other in others:
            torch.testing.assert_close(other, first, rtol=0, atol=0)
        return first

    def assert_undisturbed(self, **options):
        (epochs,) = {end["epochs"] for end in self("ends")}
        expected = _weights(undisturbed(epochs, **options))
        torch.testing.assert_close(self.assert_alike(), expected, rtol=0, atol=1e-10)

    def assert_validated_as_undisturbed(self):
        (epochs,) = {end["epochs"] for end in self("ends")}
        weights, metrics, rate = undisturbed_with_validation(epochs)
        torch.testing.assert_close(self.assert_alike(), _weights(weights), rtol=0, atol=1e-10)
        steps = epochs * -(-train.SIZE // train.BATCH)
        for end in self("ends"):
            assert end["metrics"] == pytest.approx(metrics, abs=1e-9)
            assert end["rate"] == pytest.approx(rate, rel=1e-12, abs=0)
            assert end["counts"] == [epochs, steps, steps]
        for epoch in range(epochs):
            saved = json.loads((self.folder / f"epoch-{epoch}.json").read_text())
            assert saved == pytest.approx(metrics[: epoch + 1], abs=1e-9)


def _weights(state):
    return {name: tensor for name, tensor in state.items() if name.endswith(("weight", "bias"))}


def _rank(variables, words, output):
    log = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(variables)
    torch.set_num_threads(1)
    sys.argv[1:] = words
    train.main()


class ForkedJob:
    """The real roster and store, with ranks that start at once. It needs no Ray, and replaces no rank."""

    def __init__(self, folder, ranks, *words, device="cpu", config="", abort_after=30, env=None):
        self.logs, self.notes, self.changes, self.processes = Logs(folder), [], [], []
        self.roster = Roster(1, abort_after, 30, self.notes.append, self.changes.append)
        self._coordinator = Coordinator(self.roster, "127.0.0.1", "127.0.0.1")
        self._words, self._lock, self._is_closed = [str(folder), *words], threading.Lock(), False
        self._gpu = gpu_env(4) if device == "cuda" else None
        timing = f"[watchdog]\nwarn_after = {abort_after / 2}\nabort_after = {abort_after}\n"
        (folder / "config.toml").write_text(f"{config}\n{timing}")
        # While this is bound, no other test is given the port. It does not listen, so rank 0 can.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        port = self._reservation.getsockname()[1]
        self._variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": ranks}
        self._variables |= {"GRADHOOKS_CONFIG": folder / "config.toml", "RES_OPTIONS": "attempts:0"}
        self._variables |= env or {}
        for _ in range(ranks):
            self.add()
        self._thread = threading.Thread(target=self._drive)
        self._thread.start()

    @property
    def output(self):
        return "\n".join([*(path.read_text() for path in self.logs.folder.glob("*.out")), *self.notes])

    def add(self):
        with self._lock:
            seat, own = self._coordinator.admit("here")
            variables = self._variables | {"RANK": seat.number, "LOCAL_RANK": 0} | own
            if self._gpu is None:
                variables["CUDA_VISIBLE_DEVICES"] = ""
            else:
                variables |= {name: value.format(rank=seat.number) for name, value in self._gpu.items()}
                # A rank's GPU is not its number, as is usual once ranks have come and gone.
                variables["LOCAL_RANK"] = 3 - seat.number % 4 if self._gpu["TEST_GPU"] != "0" else 0
            variables = {name: str(value) for name, value in variables.items()}
            output = self.logs.folder / f"{seat.number}.out"
            process = CONTEXT.Process(target=_rank, args=(variables, self._words, output))
            process.start()
            self.processes.append(process)
        return process

    def await_step(self, world):
        try:
            self.logs.await_step(world, lambda: not self.roster.is_over)
        except AssertionError as error:
            raise AssertionError(self.output) from error

    def finish(self, fails=False):
        self._thread.join(120)
        assert not self._thread.is_alive() and bool(self.roster.view.reason) == fails, self.output
        assert fails or [self.processes[n].exitcode for n in self.roster.view.members] == [0] * len(
            self.roster.view.members
        ), self.output
        return self

    def close(self):
        self._is_closed = True
        self._thread.join()
        for process in self.processes:
            process.kill()
            process.join()
        self._coordinator.close()
        self._reservation.close()

    def _drive(self):
        roster = self.roster
        while not self._is_closed and any(self.processes[seat.number].is_alive() for seat in roster.present):
            with self._lock:
                for seat in roster.present:
                    code = self.processes[seat.number].exitcode
                    if code is not None and code < 0:
                        roster.put_out(seat, f"was killed by signal {-code}", time.time())
                    elif code is not None:
                        roster.fail(f"member {seat.number} exited with {code}")
                self._coordinator.serve(0)
            time.sleep(0.01)
