import json
import subprocess
import sys

import pytest

from tests.integrations.test_frameworks import ENV, EXAMPLES, needs
from tests.ranks import Ranks

STEPS, LENGTH = 3, 16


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


def with_ddp(rank, world):
    from examples.finetune_distilgpt2 import finetune

    return finetune(STEPS, LENGTH)


@needs("accelerate", "transformers")
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_an_unchanged_trainer_script_reaches_ddps_loss_and_gets_a_report(tmp_path):
    try:
        download()
    except Exception as error:
        pytest.skip(f"cannot download distilbert/distilgpt2: {error}")
    with Ranks(2, ENV | {"HF_HUB_OFFLINE": "1"}) as ranks:
        expected = ranks.run(with_ddp, timeout=280)[0]

    gradhooks, folder = [sys.executable, "-m", "gradhooks"], tmp_path / "run"
    flags = "--launcher torchrun --device cpu --nproc-per-node 2 --env HF_HUB_OFFLINE=1 --replace-ddp"
    script = [EXAMPLES / "finetune_distilgpt2.py", f"--steps={STEPS}", f"--length={LENGTH}"]
    command = [*gradhooks, "run", *flags.split(), "--out", folder, *script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "with gradhooks.DataParallel for GPT2LMHeadModel" in done.stderr
    losses = json.loads(done.stdout.partition("[rank 0] losses:")[2].splitlines()[0])
    assert len(losses) == STEPS and losses == pytest.approx(expected, rel=1e-4)

    assert (folder / "report.html").exists()
    report = json.loads(subprocess.check_output([*gradhooks, "report", folder, "--json"]))
    assert (report["ranks"], report["steps"]) == (2, STEPS)
