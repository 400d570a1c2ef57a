"""Loaded by verl through VERL_USE_EXTERNAL_MODULES: notes each time that `main_ppo` starts or joins a Ray."""

import functools
import os
import sys

import ray


@functools.wraps(ray.init)
def init(*arguments, stock=ray.init, **options):
    if getattr(sys.modules["__main__"].__spec__, "name", None) == "verl.trainer.main_ppo":
        with open(os.environ["LAUNCH_LOG"], "a") as file:
            print(os.environ.get("PYTEST_CURRENT_TEST"), file=file)
    return stock(*arguments, **options)


ray.init = init
