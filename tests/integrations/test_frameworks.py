"""Each adapter against the real package, beside the same run with DDP.

One test to a framework, since each rank takes seconds to import it.
"""

import copy
import runpy
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import gradhooks
from tests.ranks import Ranks
from tests.test_project import blocks

EXAMPLES = Path(__file__).parents[2] / "examples"
LAYER = {"strategy": {"name": "layer"}}
ENV = {
    "CUDA_VISIBLE_DEVICES": "",
    "LOCAL_WORLD_SIZE": "2",
    "MASTER_ADDR": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def needs(*packages):
    return pytest.mark.skipif(not all(map(find_spec, packages)), reason=f"needs {' and '.join(packages)}")


def on_fresh_ranks(function, *args):
    with Ranks(2, ENV) as ranks:
        ranks.run(function, *args, timeout=170)


def assert_same_training(ours, theirs, steps):
    assert isinstance(ours, gradhooks.DataParallel) and type(theirs) is DDP
    assert (ours.config.strategy.name, ours.stats()["steps"]) == ("layer", steps)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    for parameter in ours.parameters():
        dist.broadcast(first := parameter.detach().clone(), 0)
        assert torch.equal(parameter, first)


def hugging_face(rank, world, folder):
    import accelerate
    import transformers

    from examples import with_accelerate, with_trainer
    from gradhooks.integrations.accelerate import Accelerator, require_data_parallel
    from gradhooks.integrations.transformers import Trainer

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, gradhooks_config=LAYER)
    ours = with_accelerate.train(accelerator)
    theirs = with_accelerate.train(accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2))
    assert_same_training(ours, theirs, steps=16)
    config = LAYER | {"optimizer": {"shard": True, "overlap": True}}
    sharded = with_accelerate.train(
        Accelerator(cpu=True, gradient_accumulation_steps=2, gradhooks_config=config)
    )
    assert_same_training(sharded, theirs, steps=16)
    assert accelerator.unwrap_model(ours) is ours.module
    if hasattr(theirs, "_is_accelerate_prepared"):
        assert accelerator.prepare(ours) is ours
    else:  # an Accelerate that would wrap its own DDP again
        with pytest.raises(gradhooks.UnsupportedError, match="twice"):
            accelerator.prepare(ours)
    for preparer in (accelerator, accelerate.Accelerator(cpu=True)):
        with pytest.raises(gradhooks.GradhooksError, match=r"twice|already"):
            preparer.prepare(gradhooks.DataParallel(nn.Linear(1, 1)))(torch.ones(1))

    trainers = []
    for make in (transformers.Trainer, lambda **given: Trainer(**given, gradhooks_config=LAYER)):
        trainers.append(make(**with_trainer.ingredients(folder)))
        trainers[-1].train()
    assert_same_training(trainers[1].model_wrapped, trainers[0].model_wrapped, steps=8)

    for name in ("with_accelerate.py", "with_trainer.py"):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    accelerator.state.distributed_type = accelerate.DistributedType.FSDP
    with pytest.raises(gradhooks.UnsupportedError, match="FSDP"):
        require_data_parallel(accelerator)


@needs("accelerate", "transformers")
@pytest.mark.slow
def test_accelerate_and_trainer(tmp_path):
    on_fresh_ranks(hugging_face, str(tmp_path))


def with_lightning(rank, world):
    from lightning.pytorch.strategies import DDPStrategy

    from examples.with_lightning import fit
    from gradhooks.integrations.lightning import GradhooksStrategy

    skip_a_bad_batch_as_the_manual_says(rank)

    def wrapper_after(strategy, manual):
        wrappers, teardown = [], strategy.teardown
        strategy.teardown = lambda: (wrappers.append(strategy.model), teardown())
        fit(strategy, manual, "cpu")
        return wrappers[0]

    for manual, steps in ((False, 8), (True, 16)):
        ours = wrapper_after(GradhooksStrategy(gradhooks_config=LAYER), manual)
        theirs = wrapper_after(DDPStrategy(find_unused_parameters=manual), manual)
        assert_same_training(ours, theirs, steps)
    static = wrapper_after(GradhooksStrategy(gradhooks_config=LAYER, static_graph=True), manual=True)
    assert_same_training(static, theirs, steps)
    sharded = LAYER | {"optimizer": {"shard": True, "overlap": True}}
    assert_same_training(
        wrapper_after(GradhooksStrategy(gradhooks_config=sharded), manual=True), theirs, steps
    )
    runpy.run_path(str(EXAMPLES / "with_lightning.py"), run_name="__main__")


def skip_a_bad_batch_as_the_manual_says(rank):
    import lightning

    from examples.with_lightning import Regression
    from gradhooks.integrations.lightning import GradhooksStrategy

    (method,) = [b for b in blocks(EXAMPLES.parent / "docs/frameworks.md", "python") if "training_step" in b]
    exec(method, names := {"nn": nn})
    torch.manual_seed(0)
    model = type("Skipping", (Regression,), {"training_step": names["training_step"]})()
    expected, x = copy.deepcopy(model.net), torch.randn(2, 2, 2, 4, 16)  # steps, micro-batches, ranks
    x[0, 1, 1] = x[1, 0, 0] = torch.nan
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.02)
    for rows in x.flatten(1, 3):
        good = rows[rows.isfinite().all(1)]
        optimizer.zero_grad()
        nn.functional.mse_loss(expected(good), good[:, :1]).backward()
        optimizer.step()

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    options = {"accelerator": "cpu", "devices": 2, "max_epochs": 1, "accumulate_grad_batches": 2}
    batches = ((batch, batch[:, :1]) for batch in x[:, :, rank].flatten(0, 1))
    lightning.Trainer(strategy=GradhooksStrategy(), **options, **quiet).fit(model, batches)
    torch.testing.assert_close(model.net.state_dict(), expected.state_dict())


@needs("lightning")
@pytest.mark.slow
def test_lightning_with_automatic_and_manual_optimisation():
    on_fresh_ranks(with_lightning)
