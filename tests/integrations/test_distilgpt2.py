import json
import shutil
import subprocess
import sys

import pytest

from tests.integrations.test_frameworks import ENV, EXAMPLES, needs
from tests.ranks import Ranks

STEPS, LENGTH = 4, 16
GRADHOOKS = [sys.executable, "-m", "gradhooks"]
# An older Trainer cannot load a checkpoint onto "cpu:0", Accelerate's name for the device of a CPU rank.
HUGGING_FACE = {"HF_HUB_OFFLINE": "1", "ACCELERATE_TORCH_DEVICE": "cpu"}
pytestmark = [needs("accelerate", "transformers"), pytest.mark.slow, pytest.mark.timeout(900)]


def download():
    import huggingface_hub

    wanted = [
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
        "generation_config.json",
        "vocab.json",
        "merges.txt",
    ]
    for name in wanted:
        huggingface_hub.hf_hub_download("distilbert/distilgpt2", name)


def finetune(rank, world, options):
    from examples.finetune_distilgpt2 import finetune

    return finetune(STEPS, LENGTH, **options)


def with_ddp(world, **options):
    with Ranks(world, ENV | HUGGING_FACE | {"LOCAL_WORLD_SIZE": str(world)}) as ranks:
        return ranks.run(finetune, options, timeout=400)[0]


def with_gradhooks(world, folder, *flags, **options):
    launch = f"--launcher torchrun --device cpu --nproc-per-node {world} --replace-ddp"
    flags = (*flags, *(f"--env={name}={value}" for name, value in HUGGING_FACE.items()))
    options = {"steps": STEPS, "length": LENGTH, **options}
    script = [EXAMPLES / "finetune_distilgpt2.py", *(f"--{key}={value}" for key, value in options.items())]
    command = [*GRADHOOKS, "run", *launch.split(), *flags, "--out", folder, *script]
    done = subprocess.run(command, cwd=folder.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "with gradhooks.DataParallel for GPT2LMHeadModel" in done.stderr
    return json.loads(done.stdout.partition("[rank 0] losses:")[2].splitlines()[0])


@pytest.fixture
def checkpoints(tmp_path):
    try:
        download()
    except Exception as error:
        pytest.skip(f"cannot download distilbert/distilgpt2: {error}")
    yield tmp_path / "checkpoints"
    shutil.rmtree(tmp_path / "checkpoints", ignore_errors=True)  # a gigabyte each


def test_an_unchanged_trainer_script_reaches_ddps_loss_whole_or_sharded_and_resumes(tmp_path, checkpoints):
    expected = with_ddp(2, save=str(checkpoints / "ddp"))
    assert len(expected) == STEPS
    assert with_gradhooks(2, tmp_path / "whole") == pytest.approx(expected, rel=1e-4)
    assert (tmp_path / "whole" / "report.html").exists()
    report = json.loads(subprocess.check_output([*GRADHOOKS, "report", tmp_path / "whole", "--json"]))
    assert (report["ranks"], report["steps"]) == (2, STEPS)

    shard = "--set", "optimizer.shard=true", "--set", "optimizer.overlap=true"
    losses = with_gradhooks(2, tmp_path / "sharded", *shard, save=checkpoints / "ours")
    assert losses == pytest.approx(expected, rel=1e-4)
    records = list(map(json.loads, (tmp_path / "sharded" / "rank-0.jsonl").read_text().splitlines()))
    assert [(each["step"], each["on"]) for each in records if each["kind"] == "scatter"] == [(0, True)]
    assert not [each for each in records if each["kind"] == "event"]
    # The last step's loss follows from the optimizer's state as it was saved.
    expected = with_ddp(3, resume=str(checkpoints / "ddp" / "checkpoint-2"))
    losses = with_gradhooks(3, tmp_path / "resumed", *shard, resume=checkpoints / "ours" / "checkpoint-2")
    assert len(losses) == STEPS and losses == pytest.approx(expected, rel=1e-4)
    report = json.loads(subprocess.check_output([*GRADHOOKS, "report", tmp_path / "resumed", "--json"]))
    assert (report["ranks"], report["steps"]) == (3, 2) and report["gather_ms"] > 0
