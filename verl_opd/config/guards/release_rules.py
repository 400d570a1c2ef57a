"""Holds the installed packages against the releases that we work on."""

import importlib.util

from omegaconf import DictConfig

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import Findings, Refusal, Untested
from verl_opd.config.lookups import uses_lora
from verl_opd.releases import FOR_EVERY_LAUNCH, PEFT, TORCH, TRANSFER_QUEUE, TRANSFORMERS_FOR_VLLM, VLLM, Package


def releases_fit(config: DictConfig, facts: Facts) -> Findings:
    if refusal := facts.inspector.breach_of_contract(config):
        yield Refusal(refusal)
    if untested := facts.inspector.untested_verl():
        yield Untested(untested)
    if not importlib.util.find_spec("transfer_queue"):  # verl first imports it inside the cluster
        yield facts.refusal_at_launch(f"{TRANSFER_QUEUE.name} is not installed here. {TRANSFER_QUEUE.remedy}")
    for package in FOR_EVERY_LAUNCH:
        if problem := package.problem(package.installed):
            yield Refusal(problem)
        yield from _if_newer(package)
    if "rocm" in (TORCH.installed or ""):
        yield Untested(f"torch {TORCH.installed}, for ROCm")


def vllm_fits(config: DictConfig, facts: Facts) -> Findings:
    if any(engine.name == VLLM.name for engine in facts.engines(config).values()):
        for package in (VLLM, TRANSFORMERS_FOR_VLLM):
            if problem := package.problem(package.installed):
                yield facts.refusal_at_launch(problem)
        yield from _if_newer(VLLM)


def peft_fits(config: DictConfig, facts: Facts) -> Findings:
    has_adapter = uses_lora(config) or any(teacher.adapter_path for teacher in facts.teachers)
    if has_adapter and (problem := PEFT.problem(PEFT.installed)):
        yield Refusal(problem)


def _if_newer(package: Package) -> Findings:
    if package.is_newer_than_tried(package.installed):
        yield Untested(f"{package.name} {package.installed} (the newest that we tried is {package.newest_tried})")
