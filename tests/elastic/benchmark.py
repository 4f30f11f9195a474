"""Measures a recovery, and the cost of being ready for one: `python -m tests.elastic.benchmark [ROUNDS]`.

Not a test. It uses the GPUs if torch sees any.
"""

import signal
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import psutil

from tests.launch.jobs import GRADHOOKS, Command, until

SCRIPT = Path(__file__).parent / "scripts" / "timed.py"
KINDS = ("elastic", "plain")
KILL_AT, WARM_UP_STEPS = 8, 30
TURNS, TURN_SECONDS = 12, 3.0  # for each round


@contextmanager
def job(kind, nodes, workload, *words):
    size = (
        [f"--nnodes={nodes - 1}:{nodes}"] if kind == "elastic" else [f"--nnodes={nodes}", "--max-restarts=1"]
    )
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "job")).mkdir()
        run = [*GRADHOOKS, "run", *size, SCRIPT, folder, workload, kind, *words]
        command = Command(run, folder, {"CUDA_VISIBLE_DEVICES": None})
        try:
            yield command, folder
        finally:
            command.kill()


def step_ends(folder):
    """A list for each process."""
    return [list(map(float, path.read_text().split())) for path in sorted(folder.glob("*.steps"))]


def seconds_to_next_step(kind, nodes, workload):
    with job(kind, nodes, workload, KILL_AT) as (_, folder):
        killed = float(until(lambda: (folder / "killed").exists() and (folder / "killed").read_text()))
        return (
            min(until(lambda: [end for ends in step_ends(folder) for end in ends if end > killed])) - killed
        )


def send(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def step_ms_in_turns(workload, order):
    """Two whole jobs, drivers and Ray included, are suspended in turn, so that both meet the same noise."""
    with ExitStack() as stack:
        jobs = {kind: stack.enter_context(job(kind, 2, workload)) for kind in order}
        for _, folder in jobs.values():
            until(lambda folder=folder: max(map(len, step_ends(folder)), default=0) > WARM_UP_STEPS, 300)
        processes = {kind: command.processes() for kind, (command, _) in jobs.items()}
        means = {kind: [] for kind in order}
        for kind, other in [order, order[::-1]] * TURNS:
            send(processes[other], signal.SIGSTOP)
            send(processes[kind], signal.SIGCONT)
            began = time.time()
            time.sleep(TURN_SECONDS)
            ends = [end for end in step_ends(jobs[kind][1])[0] if end > began + 0.3]
            means[kind].append(1000 * statistics.mean(b - a for a, b in pairwise(ends)))
    return means


def main(rounds):
    for workload, nodes in [("tensors", 2), ("tensors", 3), ("transformer", 2), ("transformer", 3)]:
        pairs = [[seconds_to_next_step(kind, nodes, workload) for kind in KINDS] for _ in range(rounds)]
        ours, restart = map(statistics.median, zip(*pairs, strict=True))
        print(
            f"{workload}, one of {nodes} ranks killed: next step after {ours:.2f} s (at most "
            f"{max(pairs)[0]:.2f}), and {restart:.2f} s with a restart: {restart / ours:.1f} times sooner",
            flush=True,
        )
    for workload in ("tensors", "transformer"):
        turns = [step_ms_in_turns(workload, KINDS[:: (-1) ** number]) for number in range(rounds)]
        ours, plain = ([ms for each in turns for ms in each[kind]] for kind in KINDS)
        ratios = [a / b for a, b in zip(ours, plain, strict=True)]
        error = statistics.stdev(ratios) / len(ratios) ** 0.5
        ours, plain = statistics.mean(ours), statistics.mean(plain)
        print(
            f"{workload}, no fault: {ours:.1f} ms a step, and {plain:.1f} ms with no elastic: "
            f"{ours / plain:.3f} times, ± {error:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 3)
