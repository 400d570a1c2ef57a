"""Launches the real `python -m verl.trainer.main_ppo` on tiny models, and reads what it left."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections import namedtuple
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from tests.support.launch_count import counting_variables
from tests.support.reference import Episode
from verl_opd.runs.folder import RunFolder

SUPPORT = Path(__file__).parent
SIMULATE = SUPPORT.parents[1] / "scripts" / "simulate.py"
TEACHER = "distillation.teacher_models.teacher_model"
LOSS = "distillation.distillation_loss"
ACTOR = "actor_rollout_ref.actor"
ROLLOUT = "actor_rollout_ref.rollout"
GREEDY = f"{ROLLOUT}.top_k=1"
REWARD = (f"reward.custom_reward_function.path={SUPPORT}/run_extras.py", "reward.custom_reward_function.name=low_words")
RESPONSE_LENGTH = 10
TINY = (
    "data.train_batch_size=8",
    "data.max_prompt_length=32",
    f"data.max_response_length={RESPONSE_LENGTH}",
    "data.shuffle=false",
    f"{LOSS}.topk=8",
    "trainer.total_training_steps=1",
    "trainer.val_before_train=false",
)
# For a run that the test ends: by a signal, a kill or a server that fails.
ENDLESS = ("trainer.total_training_steps=1000", "trainer.total_epochs=1000", "trainer.save_freq=-1")
Update = namedtuple("Update", "number prompts lr")


def added_teacher(name, **keys):
    return tuple(f"+distillation.teacher_models.{name}.{key}={value}" for key, value in keys.items())


def require_isolation():
    """Ray asks cloud metadata addresses on every start."""
    if [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] != ["lo"]:
        assert os.environ.get("VERL_OPD_TESTS_USE_NETWORK"), "Run these tests through scripts/isolated, as make does."


@contextmanager
def warm_python(folder, variables=None):
    script, address = str(SUPPORT / "warm_python.py"), str(folder / "socket")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | (variables or {})
    with subprocess.Popen([sys.executable, script, "--serve", address], env=environment, **pipes) as server:
        assert server.stdout.readline() == b"ready\n"
        yield [sys.executable, "-S", script, address]


def launch_environment(variables=None):
    """The folders of a PYTHONPATH among `variables` come first."""
    variables = variables or {}
    paths = (variables.get("PYTHONPATH"), SUPPORT, SUPPORT.parents[1], os.environ.get("PYTHONPATH"))
    path = os.pathsep.join(str(path) for path in paths if path)
    return os.environ | {"OMP_NUM_THREADS": "1"} | counting_variables() | variables | {"PYTHONPATH": path}


def spawn(command, variables, folder, log):
    """In a process group of its own, as from a terminal."""
    with open(log, "w") as output:
        return subprocess.Popen(
            command,
            env=launch_environment(variables),
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            # A shell's background jobs, and so their children, ignore Ctrl-C.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )


def processes_in(folder):
    """Those of a run, which alone work in its folder."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE and Path(process.cwd()) == folder:
                found.append(process)
    return found


class Run:
    def __init__(self, folder, overrides, python=None, env=None, simulate=None, config=None, names_its_folder=True):
        """`simulate` holds the flags for scripts/simulate.py, to launch through it. `config` is a stored file."""
        require_isolation()
        self.folder, self._mark = Path(folder), uuid.uuid4().hex
        self.folder.mkdir(parents=True, exist_ok=True)
        self.records = self.folder
        self._log = self.folder / f"{self._mark}.log"
        settings = [
            *([f"trainer.default_local_dir={self.folder}"] if names_its_folder else []),
            f"hydra.run.dir={self.folder}/hydra",
            "actor_rollout_ref.model.external_lib=engine_spy",
        ]
        command = [*(python or [sys.executable]), "-m", "verl.trainer.main_ppo"]
        if config:
            command += [f"--config-path={config.parent}", f"--config-name={config.stem}"]
        if simulate is not None:
            command = [sys.executable, str(SIMULATE), *simulate, *(["--python", shlex.join(python)] if python else [])]
        elif python:
            settings.append(f"ray_kwargs.ray_init.runtime_env.py_executable='{shlex.join(python)}'")
        variables = {"SPY_FOLDER": str(self.folder)} | (env or {})
        self.process = spawn([*command, *settings, *overrides], variables, self.folder, self._log)

    def wait(self, expect_success=True, timeout=900):
        try:
            status = self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            self.kill()
            raise AssertionError(f"The run hangs:\n{self.log[-4000:]}") from None
        assert (status == 0) == expect_success, f"Exit status {status}:\n{self.log[-6000:]}"
        return self

    def in_subfolder(self, name):
        """For a run that was given a folder of its own."""
        self.records = self.folder / name
        return self

    def wait_until(self, condition, timeout=600):
        deadline = time.monotonic() + timeout
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log[-4000:]
            time.sleep(0.1)

    def after_step(self, step):
        self.wait_until(lambda: step in self.steps)
        return self

    def processes(self):
        return processes_in(self.folder)

    def actors(self, name):
        """The processes of Ray's actors with `name` in that of their class."""
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                found += [process] if name in "".join(process.cmdline()[:1]) else []
        return found

    def assert_a_crash_loses_no_step(self, actor):
        self.actors(actor)[0].kill()
        self.wait(expect_success=False, timeout=120)
        assert "died" in self.log and self.weights(len(self.updates)).isfinite().all()
        self.assert_no_process_is_left()

    def kill(self):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def steps(self):
        return {step.step: step for step in RunFolder(self.records).steps()}

    def curve(self, metric):
        return [step.metrics[metric] for step in self.steps.values() if metric in step.metrics]

    @property
    def first_step(self):
        return self.curve("actor/distillation/loss")[0], self.curve("actor/grad_norm")[0]

    @property
    def first_episodes(self):
        """The rows of the first update."""
        return self.kept_episodes("first_batch")

    def kept_episodes(self, stem):
        files = self.folder.glob(f"{stem}_*.json")
        return [Episode(*row) for file in files for row in json.loads(file.read_text())]

    @property
    def first_gradient(self):
        return torch.load(self.folder / "first_gradient.pt")

    @property
    def updates(self):
        """Those of every launch in the folder, in order."""
        file = self.folder / "updates.jsonl"
        return [Update(*json.loads(line)) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def weights(self, step):
        (file,) = (self.records / f"global_step_{step}").glob("actor/**/huggingface/model*.safetensors")
        return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(file).items())])

    def assert_no_process_is_left(self, elsewhere=(), timeout=15):
        _, alive = psutil.wait_procs([*self.processes(), *elsewhere], timeout=timeout)
        left = [process.cmdline() for process in alive if process.status() != psutil.STATUS_ZOMBIE]
        assert not left, left

    def _events(self):
        return [tuple(json.loads(line)) for line in (self.folder / "events.jsonl").read_text().splitlines()]

    @property
    def events(self):
        """What the engines have built and computed."""
        return [each for each in self._events() if each[0] != "send"]

    @property
    def updates_and_sends(self):
        """A `U` for each update, and an `s` each time that the weights went to the rollout engines."""
        return "".join({"update": "U", "send": "s"}.get(event, "") for event, _ in self._events())
