import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import gradhooks
from gradhooks.integrations.replace_ddp import replace_ddp
from gradhooks.integrations.replace_ddp.__main__ import main
from tests.launch.jobs import GRADHOOKS, clean_environment
from tests.ranks import Ranks


class Forwarding(DDP):
    def __init__(self, module, label):
        super().__init__(module, find_unused_parameters=True)
        self.label = label


def gradient(model, rank):
    model(torch.full((1, 1), rank + 1.0)).sum().backward()
    return model.module.weight.grad.item()


def replaces_while_it_lasts(rank, world):
    real = DDP(nn.Linear(1, 1))
    with replace_ddp({"strategy": {"name": "single"}}) as replacement:
        model, subclass = DDP(module=nn.Linear(1, 1)), Forwarding(nn.Linear(1, 1), "mine")
        assert type(copy.deepcopy(real)) is DDP
        with pytest.raises(gradhooks.GradhooksError, match=r"twice|already"):
            DDP(model)
    assert replacement.wrappers >= 2
    assert type(DDP(nn.Linear(1, 1))) is DDP
    restored = pickle.loads(pickle.dumps(subclass))
    assert isinstance(restored, Forwarding) and restored.label == "mine"
    for wrapper in (model, subclass, restored):
        assert isinstance(wrapper, gradhooks.DataParallel)
        assert wrapper.config.strategy.name == "single"
        assert gradient(wrapper, rank) == 1.5


def test_ddp_and_its_subclasses_are_replaced_while_it_lasts():
    with Ranks(2) as ranks:
        ranks.run(replaces_while_it_lasts)


def test_a_bad_config_is_refused_at_once():
    with pytest.raises(gradhooks.ConfigError, match="overlap"):
        replace_ddp({"overlapp": False})


SCRIPT = """
import sys, torch, beside
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import DistributedDataParallel as Deep
if __name__ == "__main__":
    model, deep = DistributedDataParallel(torch.nn.Linear(1, 1)), Deep(torch.nn.Bilinear(1, 1, 1))
    assert type(model) is DistributedDataParallel and isinstance(model, Deep)
    print(sys.argv[1:], model.stats()["steps"], deep.stats()["steps"], flush=True)
    sys.exit(3)
"""


def command(rank, world, folder, arguments):
    sys.path.insert(0, folder if arguments[0] == "-m" else "")
    main(arguments)


@pytest.mark.parametrize("as_module", [False, True])
def test_a_script_runs_as_python_would_run_it(tmp_path, as_module):
    (tmp_path / "job.py").write_text(SCRIPT)
    (tmp_path / "beside.py").touch()
    target = ["-m", "job"] if as_module else [str(tmp_path / "job.py")]
    with Ranks(2) as ranks:
        first, second = ranks.outcomes(command, str(tmp_path), [*target, "-m", "two words"])
    assert first.error == second.error == "SystemExit: 3", first.traceback
    assert "['-m', 'two words'] 0 0" in first.output
    assert "replaced DistributedDataParallel with gradhooks.DataParallel for Linear" in first.output
    assert "for Bilinear" in first.output and "replaced" not in second.output


def test_it_says_when_there_was_nothing_to_run_or_replace(tmp_path):
    (tmp_path / "idle.py").touch()
    with Ranks(1) as ranks:
        outcomes = [
            ranks.outcomes(command, "", arguments)[0]
            for arguments in ([str(tmp_path / "idle.py")], ["absent.py"], ["-m", "absent"], ["--help"])
        ]
    assert outcomes[0].error is None and "nothing was replaced" in outcomes[0].output
    for outcome, message in zip(
        outcomes[1:], ["does not exist", "no module named absent", "usage"], strict=True
    ):
        assert message in outcome.error


SPAWNING = """
import sys, torch, torch.distributed as dist, torch.multiprocessing as mp
from torch.nn.parallel import DistributedDataParallel as DDP

def main(rank):
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)
    model = DDP(torch.nn.Linear(1, 1))
    model(torch.full((1, 1), rank + 1.0)).sum().backward()
    sys.stdout.write(f"{type(model).__module__[:9]} {model.module.weight.grad.item()}\\n")
    dist.destroy_process_group()

if __name__ == "__main__":
    mp.spawn(main, nprocs=2)
"""


@pytest.mark.slow
def test_the_replacement_reaches_the_children_of_spawn(tmp_path):
    (tmp_path / "job.py").write_text(SPAWNING)
    words = [*GRADHOOKS, "run", "--launcher=torchrun", "--replace-ddp", "job.py", tmp_path / "store"]
    done = subprocess.run(words, cwd=tmp_path, env=clean_environment(), capture_output=True, text=True)
    assert done.stdout.count("[rank 0] gradhooks 1.5") == 2, done.stderr
    assert "nothing was replaced" not in done.stderr
    assert len(list(tmp_path.glob("runs/*/rank-*.jsonl"))) == 2
