"""Each framework's own recipe, run on our layer and on nn.Embedding.

A scenario takes `kind`, an empty folder and options, and returns the trained model's scores. Every
batch has all keys, so that a lazy optimizer does what a dense one does.
"""

import os

os.environ["HF_HUB_OFFLINE"] = "1"

import logging
from functools import partial

import lightning as L
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader

import sparsetable as st
from sparsetable.torch import Embedding, SparseOptimizer

# "plain" follows torch's optimizer; "own" has its own, which is the same rule.
KINDS = ("torch", "plain", "own")
ROWS, WIDTH, LR, STRIDE = 8, 4, 0.05, 10**15
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
transformers.logging.disable_progress_bar()


def rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def ranks():
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


class Scorer(nn.Module):
    """It starts differently on each rank, and for each `seed`."""

    def __init__(self, kind, seed=0):
        super().__init__()
        self.kind, seed = kind, seed + rank()
        rule = st.optim.Adagrad(LR) if kind == "own" else None
        self.items = Embedding(WIDTH, optimizer=rule, init=st.init.Normal(std=1), seed=seed)
        if kind == "torch":
            rows = torch.from_numpy(self.items.table[torch.arange(ROWS) * STRIDE])
            self.items = nn.Embedding.from_pretrained(rows, freeze=False)
        torch.manual_seed(seed)
        self.head = nn.Linear(WIDTH, 1)

    def scores(self, ids):
        keys = ids if self.kind == "torch" else ids * STRIDE
        return self.head(self.items(keys).tanh()).mean((1, 2)).float()

    def forward(self, ids, labels):
        return {"loss": (10 * (self.scores(ids) - labels)).square().mean()}

    def result(self):
        return self.scores(torch.arange(ROWS)[:, None]).detach()


def samples(count=16):
    """Each holds all keys, and some twice."""
    generator = torch.Generator().manual_seed(0)
    extra = torch.randint(ROWS, (count, 5), generator=generator)
    ids = torch.cat([torch.arange(ROWS).expand(count, -1), extra], 1)
    return [{"ids": each, "labels": each[-1] / ROWS} for each in ids]


def new_optimizer(model, lr=LR, parameters=None):
    optimizer = torch.optim.Adagrad(parameters or model.parameters(), lr)
    is_own = any(getattr(module, "kind", None) == "own" for module in model.modules())
    return SparseOptimizer(model, dense=optimizer) if is_own else optimizer


# ---- Lightning


class Lit(L.LightningModule):
    def __init__(self, kind, seed=0):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.lr = Scorer(kind, seed), LR

    def training_step(self, batch, _):
        return self.net(**batch)["loss"]

    def validation_step(self, batch, _):
        self.net(**batch)

    def configure_optimizers(self):
        learning = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = new_optimizer(self, self.lr, learning)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


class Manual(Lit):
    def __init__(self, kind):
        super().__init__(kind)
        self.automatic_optimization = False

    def training_step(self, batch, _):
        optimizer = self.optimizers()
        with self.toggled_optimizer(optimizer):
            optimizer.zero_grad()
            self.manual_backward(self.net(**batch)["loss"])
            self.clip_gradients(optimizer, gradient_clip_val=0.5)
            optimizer.step()


class Thaw(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net.head if module.net.kind == "own" or self.head else module.net.items)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module, optimizer, lr=0.01)

    def __init__(self, head):
        super().__init__()
        self.head = head


class LaunchedAlready(LightningEnvironment):
    creates_processes_externally = True


def lit_trainer(folder, epochs=2, plugins=(), **options):
    if ranks() > 1:
        options |= {"devices": 2, "strategy": DDPStrategy(cluster_environment=LaunchedAlready())}
    quiet = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "logger"], False)
    return L.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        default_root_dir=folder,
        enable_model_summary=False,
        plugins=list(plugins),
        **quiet | options,
    )


def lit_fit(trainer, module, **options):
    loader = DataLoader(samples(), batch_size=2)
    trainer.fit(module, loader, DataLoader(samples(4), batch_size=2), **options)
    return module.net.result()


def lightning(kind, folder, module=Lit, **options):
    return lit_fit(lit_trainer(folder, **options), module(kind))


def lightning_scaled(kind, folder):
    scaler = torch.amp.GradScaler("cpu", init_scale=2**14)  # so that the first steps overflow
    plugin = MixedPrecision("16-mixed", "cpu", scaler)
    return lightning(kind, folder, plugins=[plugin], gradient_clip_val=0.5)


def lightning_lr_find(kind, folder):
    trainer, module = lit_trainer(folder), Lit(kind)
    options = {"num_training": 8, "update_attr": False, "early_stop_threshold": None}
    found = Tuner(trainer).lr_find(module, DataLoader(samples(), batch_size=2), **options)
    return torch.tensor(found.results["loss"]), lit_fit(trainer, module)


def lightning_resumed(kind, folder, callbacks=list):
    first = lit_trainer(folder, 2, callbacks=callbacks())
    before = lit_fit(first, Lit(kind))
    first.save_checkpoint(path := folder / "last.ckpt")
    assert torch.equal(Lit.load_from_checkpoint(path, seed=5).net.result(), before)
    return lit_fit(lit_trainer(folder, 3, callbacks=callbacks()), Lit(kind, 5), ckpt_path=path)


def fabric(kind, folder):
    options = {"strategy": "ddp", "devices": 2, "plugins": LaunchedAlready()} if ranks() > 1 else {}
    fabric = L.Fabric(accelerator="cpu", **options)
    fabric.launch()
    for seed in range(2):  # the second resumes the first
        model = Scorer(kind, seed)
        wrapped, optimizer = fabric.setup(model, new_optimizer(model))
        if seed:
            fabric.load(folder / "run.ckpt", {"model": wrapped, "optimizer": optimizer})
        for batch in fabric.setup_dataloaders(DataLoader(samples(), batch_size=2)):
            optimizer.zero_grad()
            fabric.backward(wrapped(**batch)["loss"])
            fabric.clip_gradients(wrapped, optimizer, max_norm=0.5)
            optimizer.step()
        fabric.save(folder / "run.ckpt", {"model": wrapped, "optimizer": optimizer})
    return model.result()


# ---- Accelerate


def forget_accelerate():
    """Its settings are global to the process."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def accelerate(kind, folder, runs=1, **options):
    for run in range(runs):  # each resumes the one before
        forget_accelerate()
        accelerator, model = Accelerator(cpu=True, **options), Scorer(kind, run)
        optimizer = new_optimizer(model)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        parts = accelerator.prepare(
            model, optimizer, DataLoader(samples(), batch_size=2), scheduler
        )
        wrapped, optimizer, loader, scheduler = parts
        if run:
            accelerator.load_state(folder)
        for batch in loader:
            with accelerator.accumulate(wrapped):
                accelerator.backward(wrapped(**batch)["loss"])
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(wrapped.parameters(), 0.5)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        if run < runs - 1:
            accelerator.save_state(folder)
            accelerator.wait_for_everyone()
    return model.result()


# ---- Transformers


def trainer(kind, folder, resumes=False, new_model=Scorer, **options):
    def train(seed, **how):
        forget_accelerate()
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            ddp_backend="gloo" if ranks() > 1 else None,
            report_to="none",
            disable_tqdm=True,
            learning_rate=LR,
            per_device_train_batch_size=2,
            max_steps=6,
            save_strategy="steps" if resumes else "no",
            save_steps=4,
            **options,
        )
        model = new_model(kind, seed)
        is_default = kind != "own" and "optim" not in options
        given = {} if is_default else {"optimizers": (new_optimizer(model), None)}
        run = transformers.Trainer(model, arguments, train_dataset=samples(), **given)
        run.remove_callback(transformers.PrinterCallback)
        run.train(**how)
        run.accelerator.wait_for_everyone()
        return model.result()

    result = train(0)
    if resumes:
        torch.testing.assert_close(train(5, resume_from_checkpoint=True), result)
    return result


OURS, PLAIN = KINDS[1:], KINDS[1:2]
SCENARIOS = {
    "Lightning": (lightning, OURS),
    "Lightning, clipped": (partial(lightning, gradient_clip_val=0.5), OURS),
    "Lightning, clipped by value": (
        partial(lightning, gradient_clip_val=0.5, gradient_clip_algorithm="value"),
        OURS,
    ),
    "Lightning, accumulated": (
        partial(lightning, accumulate_grad_batches=3, gradient_clip_val=0.5),
        OURS,
    ),
    "Lightning, bfloat16": (partial(lightning, precision="bf16-mixed"), OURS),
    "Lightning, float16 with a scaler": (lightning_scaled, OURS),
    "Lightning, float64": (partial(lightning, precision="64-true"), OURS),
    "Lightning, by hand": (partial(lightning, module=Manual), OURS),
    "Lightning, lr_find": (lightning_lr_find, OURS),
    "Lightning, resumed": (lightning_resumed, OURS),
    "Lightning, rows thawed": (partial(lightning_resumed, callbacks=lambda: [Thaw(False)]), PLAIN),
    "Lightning, head thawed": (partial(lightning_resumed, callbacks=lambda: [Thaw(True)]), OURS),
    "Fabric": (fabric, OURS),
    "Accelerate": (accelerate, OURS),
    "Accelerate, accumulated": (partial(accelerate, gradient_accumulation_steps=2), OURS),
    "Accelerate, bfloat16": (partial(accelerate, mixed_precision="bf16"), OURS),
    "Accelerate, resumed": (partial(accelerate, runs=2), OURS),
    "Trainer": (partial(trainer, weight_decay=0.1, warmup_steps=2), PLAIN),
    "Trainer, accumulated": (partial(trainer, gradient_accumulation_steps=2), PLAIN),
    "Trainer, resumed": (partial(trainer, resumes=True), PLAIN),
    "Trainer, given an optimizer": (partial(trainer, resumes=True, optim="adagrad"), OURS),
}


def run(name, folder):
    """The scenario's result for each kind of layer."""
    scenario, kinds = SCENARIOS[name]
    results = {}
    for kind in "torch", *kinds:
        (own := folder / f"{name}, {kind}").mkdir(parents=True, exist_ok=True)
        results[kind] = scenario(kind, own)
    return results


def assert_as_torchs(name, results):
    tolerance = 1e-2 if "float16" in name else 1e-4
    for kind in results.keys() - {"torch"}:
        torch.testing.assert_close(results[kind], results["torch"], rtol=tolerance, atol=tolerance)
