"""scripts/train.sbatch, with stand-ins for Slurm's commands, Ray and the launch."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from hydra._internal.utils import get_args_parser

SCRIPT = Path(__file__).parents[1] / "scripts" / "train.sbatch"
# Each notes its arguments, and its id. Only what the script ends has a reason to end.
STAND_INS = {
    "srun": """
        note srun "$@"; while [[ $1 == --* ]]; do shift; done
        ROCR_VISIBLE_DEVICES=0 exec "$@" """,
    "ray": """
        role=worker; [[ $* == *--head* ]] && role=head
        note $role "$@" "rocr=$ROCR_VISIBLE_DEVICES"
        [[ $BROKEN == $role ]] && exit 1
        [[ $ABSENT == $role ]] || touch $role.joined
        exec sleep 600""",
    "scontrol": """
        if [[ $1 == show ]]; then echo "JobId=41\n   JobState=${STATE:-RUNNING Reason=None} Dependency=(null)"; exit; fi
        [[ -e scontrol.args ]] && touch twice
        note scontrol "$@"; exit ${REFUSES:-0}""",
    "python": """
        if [[ $2 == *get_node_ip_address* ]]; then echo 127.0.0.1; exit; fi
        if [[ $1 == -c ]]; then [[ -e head.joined && ($3 == 1 || -e worker.joined) ]]; exit; fi
        save() { touch saving; until [[ -e may_end ]]; do sleep 0.02; done; kill -0 $(<head.pid) && touch saved; }
        trap 'save; exit ${AFTER_SIGNAL:-138}' USR1
        trap 'save; exit 143' TERM
        echo $RAY_ADDRESS > address; note launch "$@"
        [[ $STATUS ]] && exit $STATUS
        while true; do sleep 0.02; done""",
}
NOTE = """#!/bin/bash\nnote() { echo $$ > $1.pid; printf '%s\\0' "${@:2}" > $1.$$; mv $1.$$ $1.args; }\n"""
JOB = {"SLURM_JOB_ID": "41", "SLURM_JOB_NUM_NODES": "3", "SLURMD_NODENAME": "n1", "SLURM_GPUS_ON_NODE": "8"}


class Job:
    def __init__(self, folder, arguments, variables):
        self.folder = folder
        (folder / "bin").mkdir()
        for name, body in STAND_INS.items():
            (folder / "bin" / name).write_text(NOTE + body)
            (folder / "bin" / name).chmod(0o755)
        environment = {"PATH": f"{folder}/bin:{os.defpath}"} | JOB | variables
        with open(folder / "log", "w") as log:
            options = {"cwd": folder, "env": environment, "stdout": log, "stderr": log, "start_new_session": True}
            self.process = subprocess.Popen([SCRIPT, *arguments], **options)

    def wait_for(self, name):
        deadline = time.monotonic() + 60
        while not (self.folder / name).exists():
            assert time.monotonic() < deadline and self.process.poll() is None, self.log
            time.sleep(0.01)
        return self

    def signal(self, *numbers):
        """The later ones come during the save."""
        self.wait_for("launch.args")
        for number in numbers:
            self.process.send_signal(number)
            self.wait_for("saving")
        (self.folder / "may_end").touch()
        return self

    def status(self):
        status = self.process.wait(60)
        assert not [file for file in self.folder.glob("*.pid") if psutil.pid_exists(int(file.read_text()))]
        return status

    def arguments(self, name):
        file = self.folder / f"{name}.args"
        return file.read_text().split("\0")[:-1] if file.exists() else None

    @property
    def log(self):
        return (self.folder / "log").read_text()


@pytest.fixture
def submit(tmp_path):
    jobs = []

    def start(*arguments, **variables):
        jobs.append(Job(tmp_path, arguments or ["algorithm=opd"], variables))
        return jobs[-1]

    yield start
    for job in jobs:
        with suppress(ProcessLookupError):
            os.killpg(job.process.pid, signal.SIGKILL)


def test_slurm_is_asked_for_notice_to_the_script_alone_and_to_keep_the_log():
    options = re.findall(r"^#SBATCH (\S+)", SCRIPT.read_text().split("\n\n")[0], re.MULTILINE)
    assert {"--signal=B:USR1@600", "--requeue", "--open-mode=append", "--ntasks-per-node=1"} <= set(options)


def test_it_starts_ray_on_each_node_and_launches_with_the_overrides_intact(submit, tmp_path):
    typed = ["a.b='x  y'", "c=[1, 2]", 'd="$(touch ran) `touch ran` *"', "e=${f}", "g='two\nlines'", "trainer.nnodes=2"]
    job = submit(*typed, STATUS="0")
    assert job.status() == 0 and not (tmp_path / "ran").exists()
    ours = ["trainer.nnodes=3", "trainer.n_gpus_per_node=8"]
    assert job.arguments("launch") == ["-m", "verl.trainer.main_ppo", *ours, *typed]
    assert (tmp_path / "address").read_text() == "127.0.0.1:20041\n"
    assert {"--head", "--block", "--node-ip-address=127.0.0.1", "--port=20041", "rocr="} <= set(job.arguments("head"))
    assert {"--block", "--address=127.0.0.1:20041", "rocr="} <= set(job.arguments("worker"))
    assert job.arguments("srun")[:3] == ["--nodes=2", "--ntasks=2", "--exclude=n1"]


@pytest.mark.parametrize(
    "typed",
    [
        ["--config-path", "/runs/a", "--config-name=config", "a=1"],
        ["~a", "b=1", "--config-name", "config"],
        ["--config-name=config"],
    ],
)
def test_hydra_reads_its_flags_beside_our_overrides(submit, typed):
    job = submit(*typed, STATUS="0", SLURM_JOB_NUM_NODES="1", SLURM_GPUS_ON_NODE="")
    assert job.status() == 0 and job.arguments("worker") is None
    alone, launched = (vars(get_args_parser().parse_args(each)) for each in (typed, job.arguments("launch")[2:]))
    assert launched == alone | {"overrides": ["trainer.nnodes=1", *alone["overrides"]]}


@pytest.mark.parametrize(
    ("variables", "requeued"), [({}, "41"), ({"SLURM_ARRAY_JOB_ID": "41", "SLURM_ARRAY_TASK_ID": "2"}, "41_2")]
)
def test_at_the_time_limit_it_saves_while_ray_is_up_and_then_requeues(submit, tmp_path, variables, requeued):
    job = submit(**variables).signal(signal.SIGUSR1)
    assert job.status() == 138 and (tmp_path / "saved").exists()
    assert job.arguments("scontrol") == ["requeue", requeued]


@pytest.mark.parametrize(
    ("signals", "variables", "status"),
    [
        pytest.param([], {"STATUS": "0"}, 0, id="finished"),
        pytest.param([], {"STATUS": "1"}, 1, id="failed"),
        pytest.param([], {"STATUS": "138"}, 138, id="another's signal to the launch"),
        pytest.param([signal.SIGTERM], {"STATE": "COMPLETING Reason=None"}, 143, id="cancelled"),
        pytest.param([signal.SIGUSR1, signal.SIGTERM], {}, None, id="cancelled during the save"),
        pytest.param([signal.SIGUSR1], {"AFTER_SIGNAL": "0"}, 0, id="finished within the notice"),
        pytest.param([signal.SIGUSR1], {"AFTER_SIGNAL": "1"}, 1, id="failed within the notice"),
        pytest.param([signal.SIGUSR1], {"SLURM_RESTART_COUNT": "20"}, 138, id="requeued too often"),
    ],
)
def test_otherwise_it_does_not_requeue(submit, tmp_path, signals, variables, status):
    job = submit(**variables)
    if signals:
        job.signal(*signals)
    assert job.status() in ([138, 143] if status is None else [status])
    assert job.arguments("scontrol") is None and (tmp_path / "saved").exists() == bool(signals)


def test_a_save_that_outlasts_the_notice_is_requeued_before_slurm_kills_the_job(submit, tmp_path):
    job = submit(STATE="COMPLETING Reason=TimeLimit").wait_for("launch.args")
    job.process.send_signal(signal.SIGUSR1)
    job.wait_for("saving").process.terminate()
    assert job.wait_for("scontrol.args").arguments("scontrol") == ["requeue", "41"]
    assert job.signal().status() != 0 and not (tmp_path / "twice").exists()


def test_a_requeue_that_slurm_refuses_is_a_failure(submit):
    job = submit(REFUSES="1").signal(signal.SIGUSR1)
    assert job.status() == 1 and "Submit it again" in job.log


@pytest.mark.parametrize(
    ("arguments", "variables", "said"),
    [
        ([], {"BROKEN": "head"}, "Ray did not start"),
        ([], {"BROKEN": "worker"}, "Ray did not start"),
        ([], {"ABSENT": "worker", "RAY_START_SECONDS": "0"}, "node(s) after 0 s"),
        ([], {"MAX_REQUEUES": "many"}, "whole numbers"),
        ([], {"SLURM_JOB_ID": ""}, "Submit it with"),
        (["trainer.resume_mode=disable"], {}, "would go back to the same step"),
    ],
)
def test_what_cannot_work_ends_before_the_launch(submit, arguments, variables, said):
    job = submit(*arguments, **variables)
    assert job.status() == 1 and said in job.log
    assert job.arguments("launch") is None and job.arguments("scontrol") is None


def test_a_notice_before_ray_is_up_does_not_requeue_and_others_processes_go_on(submit):
    job = submit(ABSENT="worker").wait_for("worker.args")
    with subprocess.Popen([sys.executable, "-c", "input()", "ray", "start"], stdin=subprocess.PIPE) as bystander:
        job.process.send_signal(signal.SIGUSR1)
        assert job.status() == 1 and "Raise sbatch's --time" in job.log and job.arguments("scontrol") is None
        bystander.communicate(b"\n")
    assert bystander.returncode == 0
