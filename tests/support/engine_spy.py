"""Loaded into a run through `model.external_lib`: notes what verl's engines do, and spoils or pauses it on request."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from nan_gradient import with_nan_gradient
from run_events import note_events
from verl.workers.engine.base import BaseEngine
from verl.workers.engine.fsdp.transformer_impl import FSDPEngine

FOLDER = Path(os.environ["SPY_FOLDER"])


def note(event, engine):
    if engine.rank == 0:
        with open(FOLDER / "events.jsonl", "a") as file:
            file.write(json.dumps([event, Path(engine.model_config.path).name]) + "\n")


def note_run_event(name):
    with open(FOLDER / "run_events.txt", "a") as file:
        print(name, file=file)


if "verl_opd.integration.driver.trainer" in sys.modules:
    note_events(note_run_event)


def pause():
    (FOLDER / "paused").touch()
    while (FOLDER / "paused").exists():
        time.sleep(0.1)


def spy_on(name):
    def replace(spy):
        stock = getattr(FSDPEngine, name)
        setattr(FSDPEngine, name, lambda engine, *args, **kwargs: spy(engine, lambda: stock(engine, *args, **kwargs)))

    return replace


def keep_rows(stem, engine, data, *further_columns, replaces=True):
    file = FOLDER / f"{stem}_{engine.get_data_parallel_rank()}.json"
    if engine.is_mp_src_rank_with_outputs() and (replaces or not file.exists()):
        names = ("prompts", "responses", "response_mask", *further_columns)
        rows = zip(*([row.tolist() for row in data[name].unbind()] for name in names), strict=True)
        file.write_text(json.dumps([row for row in rows if any(row[2])]))


def train_batch(engine, data, loss_function, stock=BaseEngine.train_batch):
    """An update's number is its place in the schedule, which a checkpoint holds."""
    keep_rows("first_batch", engine, data, replaces=False)
    scheduler = engine.lr_scheduler
    number = 1 + (scheduler.last_epoch if hasattr(scheduler, "last_epoch") else scheduler.num_steps)
    if os.environ.get("SPY_KEEP_SAMPLES"):
        keep_rows(f"samples_{number}", engine, data, "rollout_log_probs")
    if torch.distributed.get_rank() == 0:
        with open(FOLDER / "updates.jsonl", "a") as file:
            prompts = sorted(row.tolist() for row in data["prompts"].unbind())
            file.write(json.dumps([number, prompts, engine.optimizer.param_groups[0]["lr"]]) + "\n")

    is_spoilt = number >= float(os.environ.get("SPY_NAN_FROM", "inf"))
    return stock(engine, data, with_nan_gradient(loss_function) if is_spoilt else loss_function)


BaseEngine.train_batch = train_batch


@spy_on("initialize")
def _(engine, proceed):
    note("build", engine)
    return proceed()


def infer_batch(engine, data, *arguments, stock=FSDPEngine.infer_batch, **options):
    note("infer", engine)
    if os.environ.get("SPY_KEEP_LAST_PASS") and "prompts" in data:  # a teacher gets none
        keep_rows("last_pass", engine, data)
    return stock(engine, data, *arguments, **options)


FSDPEngine.infer_batch = infer_batch


@spy_on("optimizer_step")
def _(engine, proceed):
    note("update", engine)
    engine.updates = getattr(engine, "updates", 0) + 1
    if engine.updates == 1 and engine.engine_config.strategy == "fsdp2":
        gradient = [p.grad.full_tensor().flatten() for p in engine.module.parameters() if p.grad is not None]
        if engine.rank == 0:
            torch.save(torch.cat(gradient).cpu(), FOLDER / "first_gradient.pt")
    return proceed()


@spy_on("get_per_tensor_param")
def _(engine, proceed):
    note("send", engine)
    return proceed()


@spy_on("save_checkpoint")
def _(engine, proceed):
    engine.saves = getattr(engine, "saves", 0) + 1
    proceed()
    if str(engine.saves) == os.environ.get("SPY_PAUSE_IN_SAVE"):
        pause()
