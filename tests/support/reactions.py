"""What a fake host does at an event, and the settings of the runs that the tests of the trainer share."""

from tests.support.fake_host import Killed
from verl_opd.errors import UserError

GIVEN = "distillation.off_policy"
MODES = {
    "sync": (),
    "colocate_async": ("trainer.v1.trainer_mode=colocate_async",),
    "separate_async": ("trainer.v1.trainer_mode=separate_async", "actor_rollout_ref.actor.ppo_mini_batch_size=4"),
}


def crash(host):
    raise RuntimeError("CUDA error")


def refuse(host):
    raise UserError("A function returned NaN.")


def kill(host):
    raise Killed


def send_signal(host):
    host.signal = "SIGTERM"


def hang_a_server(host):
    host.server_hangs = True


def hang_a_rank(host):
    """One rank has failed, and the others wait for it."""
    host.ranks_hang = True
    raise RuntimeError("NCCL error")


def setting(**values):
    return lambda host: vars(host).update(values)


def at_number(number, fault):
    return lambda host, event: len(host.events) - 1 == number and fault(host)


def at(name, step, fault):
    """Only the first time."""
    waiting = [fault]
    return lambda host, event: (event, host.step) == (name, step) and waiting and waiting.pop()(host)


def each_of(*reactions):
    return lambda host, event: [react(host, event) for react in reactions]
