"""Each mistake is found under Trainer and Lightning, and our figures reach their TensorBoard files."""

import gc
import struct
from contextlib import contextmanager

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import gradhooks
from gradhooks.report.summary import summarize
from tests.integrations.test_frameworks import ENV, needs
from tests.observe import mistakes
from tests.observe.test_findings import assert_found
from tests.ranks import Ranks, gpu_env

MISTAKES = "same_data", "repeated_epoch", "unneeded_sync", "spike", "memory_growth"


class Unreachable:
    """A loader whose sampler the framework cannot find, and so cannot give an epoch."""

    def __init__(self, loader):
        self._loader = loader

    def __len__(self):
        return len(self._loader)

    def __iter__(self):
        return iter(self._loader)


def loader_with(mistake):
    data = mistakes.samples(2 * 8 * 32)
    if mistake == "same_data":
        return DataLoader(data, 8)
    loader = DataLoader(data, 8, sampler=DistributedSampler(data, shuffle=mistake == "repeated_epoch"))
    return Unreachable(loader)


@contextmanager
def recorded(folder):
    """The config for one job. Its wrapper is collected afterwards, so that it looks for no more mistakes."""
    yield {"telemetry": {"dir": str(folder)}}
    gc.collect()
    gradhooks.telemetry.flush_all()


def under_trainer(rank, world, device, folder):
    import transformers

    from gradhooks.integrations.transformers import Trainer

    class Model(mistakes.Net):
        def forward(self, data, mask, id):
            loss = super().forward({"data": data, "mask": mask})
            self.passes += 1
            return {"loss": mistakes.plant(self.mistake, rank, self.passes - 1, loss, self.kept)}

    class Callback(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            assert device == "cuda" or gradhooks.stats()["steps"] == state.global_step

    def train(make, mistake, **options):
        model, accumulates = Model(), mistake == "unneeded_sync"
        model.mistake, model.passes, model.kept = mistake, 0, []
        arguments = transformers.TrainingArguments(
            str(folder / "output"),
            use_cpu=device == "cpu",
            num_train_epochs=3,
            gradient_accumulation_steps=1 + accumulates,
            accelerator_config={"gradient_accumulation_kwargs": {"sync_each_batch": accumulates}},
            optim="sgd",
            report_to="none",
            save_strategy="no",
            logging_steps=10,
            disable_tqdm=True,
        )
        callbacks = [Callback()]
        if mistake is None and rank == 0:
            from tensorboardX import SummaryWriter

            writer = SummaryWriter(str(folder / "tensorboard"))
            callbacks.append(transformers.integrations.TensorBoardCallback(writer))
        trainer = make(model, arguments, train_dataset=[None], callbacks=callbacks, **options)
        trainer.get_train_dataloader = lambda: loader_with(mistake)
        trainer.train()
        trainer.accelerator.free_memory()
        if hasattr(trainer.model_wrapped, "stats"):
            trainer.model_wrapped._replica().flush_log()

    for mistake in MISTAKES:
        with recorded(folder / mistake) as config:
            train(Trainer, mistake, gradhooks_config=config)
    with recorded(folder / "sound") as config, gradhooks.watch(config):
        train(transformers.Trainer, None)


def under_lightning(rank, world, device, folder):
    import lightning
    from lightning.pytorch.loggers import TensorBoardLogger

    from gradhooks.integrations.lightning import GradhooksStrategy

    class Model(lightning.LightningModule):
        def __init__(self, mistake):
            super().__init__()
            self.net, self.mistake, self.kept = mistakes.Net(), mistake, []
            self.automatic_optimization = mistake != "unneeded_sync"

        def training_step(self, batch, index):
            loss = mistakes.plant(self.mistake, rank, self.global_step, self.net(batch), self.kept)
            if self.automatic_optimization:
                return loss
            self.manual_backward(loss)
            if index % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()
            return None

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.001)

        def on_train_end(self):
            self.trainer.strategy.model._replica().flush_log()

    for mistake in (*MISTAKES, None):
        with recorded(folder / (mistake or "sound")) as config:
            lightning.Trainer(
                strategy=GradhooksStrategy(gradhooks_config=config),
                accelerator=device,
                devices=2,
                max_epochs=3,
                use_distributed_sampler=False,
                logger=mistake is None and TensorBoardLogger(folder / "tensorboard"),
                log_every_n_steps=10,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            ).fit(Model(mistake), loader_with(mistake))


def scalars_in(folder):
    """By tag, the values in a TensorBoard event file. Each record has a length and two checksums."""
    from tensorboardX.proto.event_pb2 import Event

    found = {}
    for path in folder.rglob("events.out.tfevents.*"):
        data, start = path.read_bytes(), 0
        while start < len(data):
            [length] = struct.unpack_from("<Q", data, start)
            for value in Event.FromString(data[start + 12 : start + 12 + length]).summary.value:
                found.setdefault(value.tag.removeprefix("train/"), []).append(value.simple_value)
            start += length + 16
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [
        pytest.param(under_trainer, marks=needs("transformers", "accelerate", "tensorboardX")),
        pytest.param(under_lightning, marks=needs("lightning", "tensorboardX")),
    ],
)
def test_mistakes_are_found_and_figures_reach_tensorboard(tmp_path, device, job):
    env = ENV if device == "cpu" else gpu_env(2) | {k: v for k, v in ENV.items() if not k.startswith("CUDA")}
    with Ranks(2, env) as ranks:
        ranks.run(job, device, tmp_path, timeout=280)
    for mistake in MISTAKES:
        assert_found(tmp_path / mistake, mistake)
    assert summarize(tmp_path / "sound").findings == []
    scalars = scalars_in(tmp_path / "tensorboard")
    for key in "step_ms", "backward_ms", "grad_norm", "memory_bytes":
        assert len(scalars[f"gradhooks/{key}"]) == 9 and min(scalars[f"gradhooks/{key}"]) > 0
    assert ("gradhooks/own_grad_norm" in scalars) == (job is under_lightning)
