"""What a run had spent by each step."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from verl_opd.config.devices import demand_of_training
from verl_opd.report.runs import LENGTH, STEP_SECONDS, TOKENS
from verl_opd.runs.folder import Launch
from verl_opd.runs.scores import select

STEPS, SAMPLED_TOKENS, DEVICE_HOURS = "steps", "sampled tokens", "device hours"
_GIVEN_SHARE = "off_policy/share"
COST_METRICS = (TOKENS, LENGTH, _GIVEN_SHARE, STEP_SECONDS)

Curves = Mapping[str, Mapping[int, float]]
Costs = dict[str, dict[int, float]]  # by axis and step; without an axis that the run's records cannot give


def costs_of(launches: Sequence[Launch], curves: Curves, last_step: int) -> Costs:
    """Each step counts under the launch that did it. Work that a resume did again counts once."""
    start, ends = launches[0].step, [*(launch.step for launch in launches[1:]), last_step]
    stretches = [(launch, range(launch.step + 1, end + 1)) for launch, end in zip(launches, ends, strict=True)]
    spent = {}
    if TOKENS in curves:
        spent[SAMPLED_TOKENS] = [count for launch, steps in stretches for count in _sampled(launch, steps, curves)]
    devices = [_devices(launch) for launch in launches]
    if (seconds := curves.get(STEP_SECONDS)) and all(devices):
        spent[DEVICE_HOURS] = [
            seconds.get(step, 0.0) * count / 3600
            for (_, steps), count in zip(stretches, devices, strict=True)
            for step in steps
        ]
    totals = {axis: dict(enumerate(accumulate(each, initial=0.0), start)) for axis, each in spent.items()}
    return {STEPS: {step: float(step) for step in range(start, last_step + 1)}} | totals


def _sampled(launch: Launch, steps: range, curves: Curves) -> Iterator[float]:
    """The run's own count includes given answers, so a step that has any goes by its rollouts' mean length."""
    counted, lengths, shares = {0: 0.0, **curves[TOKENS]}, curves.get(LENGTH, {}), curves.get(_GIVEN_SHARE, {})
    prompts = select(launch.config, "data.train_batch_size") or 0
    answers = prompts * (select(launch.config, "actor_rollout_ref.rollout.n") or 1)
    for step in steps:
        now, before = counted.get(step), counted.get(step - 1)
        if now is not None and before is not None and now >= before and not shares.get(step):
            yield now - before
        else:
            yield lengths.get(step, 0.0) * answers * (1 - shares.get(step, 0.0))


def _devices(launch: Launch) -> int:
    """Those of the student, teachers, reward model and separate rollouts. 0 if the config does not say."""
    try:
        return demand_of_training(OmegaConf.create(launch.config)).devices
    except OmegaConfBaseException:
        return 0
