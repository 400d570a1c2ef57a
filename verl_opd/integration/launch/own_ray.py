"""The Ray that verl starts for one launch: it outlasts the launch's signals, and ends with the launch."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import ray
from ray._private import services

from verl_opd.errors import UserError, first_line
from verl_opd.integration.replacing import replaced


@contextmanager
def own_ray(after_start: Callable[[], None], while_connected: AbstractContextManager[None]) -> Iterator[None]:
    """A Ray that the user's script has started is left alone."""
    if ray.is_initialized():
        with while_connected:
            yield
        return
    start, stack = ray.init, ExitStack()
    # A signal to the process group would end Ray before the save. Linux still ends these when their parent dies.
    detached = functools.partial(services.ConsolePopen, start_new_session=sys.platform == "linux")

    def start_detached(*arguments: Any, **options: Any) -> Any:
        try:
            with replaced(services, "ConsolePopen", detached):
                context = start(*arguments, **options)
        except ConnectionError as error:
            raise UserError(f"Ray did not start: {first_line(error)}. Check ray_kwargs.ray_init.address.") from error
        after_start()
        stack.enter_context(while_connected)
        return context

    try:
        with stack, replaced(ray, "init", start_detached):
            yield
    finally:
        ray.shutdown()
