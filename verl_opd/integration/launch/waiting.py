"""Says what Ray has not yet placed or started for this job. verl would wait for it in silence, and for ever."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import ray
from ray._private import state
from tqdm import tqdm

from verl_opd.config.devices import Demand, describe_nodes
from verl_opd.config.wording import counted
from verl_opd.integration.launch.cluster import device_resource, may_grow, node_of, require_room

_LOOK_SECONDS = 5.0
_GROUP_SECONDS = 10.0  # Ray places a group at once if it has room
_ACTOR_SECONDS = 120.0  # a process may import for a minute from a network's disk
_REPEAT_SECONDS = 300.0


class Waits:
    def __init__(self) -> None:
        self._job = ray.get_runtime_context().get_job_id()
        self._since: dict[str, float] = {}  # by the id of a group or an actor
        self._said: tuple[str, float] | None = None

    def news(self, now: float) -> str | None:
        groups, actors = self._pending_groups(), self._pending_actors()
        self._since = {key: self._since.get(key, now) for key in (*groups, *actors)}
        sizes = Counter(size for key, size in groups.items() if now - self._since[key] >= _GROUP_SECONDS)
        names = Counter(name for key, name in actors.items() if now - self._since[key] >= _ACTOR_SECONDS)
        if not (sizes or names):
            self._said = None
            return None
        awaited = [f"{counted(count, 'group')} of {size} on one node" for size, count in sizes.items()]
        awaited += [f"{count} × {name}" for name, count in names.items()]
        what = ", and ".join(awaited)
        if self._said and self._said[0] == what and now - self._said[1] < _REPEAT_SECONDS:
            return None
        self._said = what, now
        return f"verl-opd has waited {now - min(self._since.values()):.0f} s for {what}. {_what_is_free(bool(sizes))}"

    def _pending_groups(self) -> dict[str, str]:
        """A group's id ends with its job's."""
        device, found = device_resource(), {}
        for key, group in ray.util.placement_group_table().items():
            if key.endswith(self._job) and group["state"] in ("PENDING", "RESCHEDULING"):
                bundles = group["bundles"].values()
                size = node_of({name: sum(each.get(name, 0) for each in bundles) for name in (device, "CPU")})
                found[key] = f"{counted(size.devices, device)} and {counted(size.cpus, 'CPU')}"
        return found

    def _pending_actors(self) -> dict[str, str]:
        actors = state.actors(job_id=ray.JobID.from_hex(self._job), actor_state_name="PENDING_CREATION")
        return {
            key: f"{actor['ActorClassName']} to {'finish starting' if actor['Pid'] else 'get a process'}"
            for key, actor in actors.items()
        }


def _what_is_free(lacks_room: bool) -> str:
    free = [node_of(resources) for resources in state.available_resources_per_node().values()]
    text = f"Free in the Ray cluster: {describe_nodes(free, device_resource())}."
    if not lacks_room:
        return f"{text} Each process needs a node with a CPU free. See `ray status`, and the log above."
    cause = "Ray's autoscaler may add nodes, or another job may end" if may_grow() else "Another job may hold the rest"
    return f"{text} {cause}: see `ray status`. Ctrl-C ends the wait."


@contextmanager
def room_awaited(demand: Demand) -> Iterator[None]:
    """While Ray is connected. It refuses a wait that could never end, and reports the others."""
    if ray.util.client.ray.is_connected():  # behind a ray:// address, the cluster's tables are out of reach
        yield
        return
    require_room(demand)
    waits, has_ended = Waits(), threading.Event()

    def report() -> None:
        while not has_ended.wait(_LOOK_SECONDS):
            with suppress(ray.exceptions.RayError):  # the launch itself meets a cluster that is gone, and says so
                if news := waits.news(time.monotonic()):
                    tqdm.write(news, file=sys.stderr)

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join(_LOOK_SECONDS)  # a look after Ray's end would start another Ray
