"""How the launching process asks the trainer to stop. A file would not do: NFS may hide a new one for a minute."""

import ray
from ray.experimental import internal_kv

_NAMESPACE = "verl_opd"


def _key(launch: str | None, what: str) -> str:
    return f"{launch}/{what}"


def start_listening(launch: str | None) -> None:
    internal_kv._internal_kv_put(_key(launch, "listening"), "1", namespace=_NAMESPACE)


def ask_to_stop(launch: str | None, signal_name: str) -> bool:
    """False if training has not begun."""
    if not (ray.is_initialized() and internal_kv._internal_kv_exists(_key(launch, "listening"), namespace=_NAMESPACE)):
        return False
    internal_kv._internal_kv_put(_key(launch, "stop"), signal_name, namespace=_NAMESPACE)
    return True


def received_signal(launch: str | None) -> str | None:
    name = internal_kv._internal_kv_get(_key(launch, "stop"), namespace=_NAMESPACE)
    return name and name.decode()
