"""Trains a small model with one of the trainers, as docs/guides/trainers.md tells users to.

usage: train.py TRAINER FOLDER [BACKEND]

Without BACKEND, the trainer chooses its own. Each rank saves its results in FOLDER.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

BATCH_SIZE = 4


def samples():
    # The count leaves an uneven last batch, which the trainers pad or gather in their own ways.
    inputs = torch.randn(50, 8, generator=torch.Generator().manual_seed(0))
    return [{"inputs": row, "labels": row[:3].argmax()} for row in inputs]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        # The ranks start from different weights, so the trainer's broadcast matters.
        torch.manual_seed(int(os.environ.get("LOCAL_RANK", "0")))
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 3))

    def forward(self, inputs, labels):
        logits = self.layers(inputs)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def save(folder, model, **results):
    weights = {name: value.detach().clone() for name, value in model.named_parameters()}
    # Lightning and DeepSpeed create groups of their own.
    backends = sorted({str(dist.get_backend(g)) for g in dist.distributed_c10d._world.pg_map})
    saved = {"backends": backends, "results": {"weights": weights, **results}}
    torch.save(saved, folder / f"rank{dist.get_rank()}.pt")


def with_transformers(folder, backend):
    from transformers import Trainer, TrainingArguments

    if backend:
        dist.init_process_group(backend)
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=BATCH_SIZE,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        save_strategy="epoch",
        report_to="none",
    )
    model = Classifier()
    trainer = Trainer(model, arguments, train_dataset=samples())
    loss = trainer.train().training_loss
    save(folder, model, loss=loss, logits=torch.tensor(trainer.predict(samples()).predictions))


def with_accelerate(folder, backend):
    from accelerate import Accelerator

    if backend:
        dist.init_process_group(backend)
    accelerator = Accelerator(cpu=True)
    model = Classifier()
    wrapped, optimizer, loader = accelerator.prepare(
        model, torch.optim.Adam(model.parameters(), 0.01), DataLoader(samples(), BATCH_SIZE)
    )
    logits = []
    for batch in loader:
        optimizer.zero_grad()
        outputs = wrapped(**batch)
        accelerator.backward(outputs["loss"])
        optimizer.step()
        logits.append(accelerator.gather_for_metrics(outputs["logits"].detach()))
    save(folder, model, logits=torch.cat(logits))
    accelerator.end_training()


def with_lightning(folder, backend):
    import lightning
    from lightning.pytorch.strategies import DDPStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Classifier()

        def training_step(self, batch):
            loss = self.model(**batch)["loss"]
            self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    devices = int(os.environ.get("LOCAL_WORLD_SIZE", "2"))
    trainer = lightning.Trainer(
        strategy=DDPStrategy(process_group_backend=backend),
        accelerator="cpu",
        devices=devices,
        num_nodes=2 // devices,
        max_epochs=2,
        default_root_dir=folder,
        logger=False,
    )
    module = Module()
    trainer.fit(module, DataLoader(samples(), BATCH_SIZE))
    save(folder, module, loss=trainer.callback_metrics["loss"])


def with_deepspeed(folder, backend):
    import deepspeed

    if backend:
        deepspeed.init_distributed(backend)
    models, losses = nn.ModuleList(), []
    for stage in range(4):
        model = Classifier()
        engine, _, loader, _ = deepspeed.initialize(
            model=model,
            optimizer=torch.optim.Adam(model.parameters(), 0.01),
            training_data=samples(),
            config={
                "train_micro_batch_size_per_gpu": BATCH_SIZE,
                "gradient_clipping": 1.0,
                "zero_optimization": {"stage": stage},
            },
        )
        for batch in loader:
            loss = engine(**batch)["loss"]
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
        engine.save_checkpoint(folder / f"stage{stage}")
        models.append(model)
    with deepspeed.zero.GatheredParameters(models[-1].parameters()):
        save(folder, models, losses=losses)


if __name__ == "__main__":
    torch.set_num_threads(1)  # The launchers' defaults differ, and with them the rounding.
    trainer, folder, backend = [*sys.argv[1:], None][:3]
    globals()[f"with_{trainer}"](Path(folder), backend)
