"""Refuses to mix the answers of two sets of weights that go by one name."""

from dataclasses import replace

from verl_opd.errors import UserError
from verl_opd.generation.store import AnswerStore
from verl_opd.models.weights import BadFiles, weight_files
from verl_opd.runs.fingerprint import fingerprint
from verl_opd.teachers.identity import Identity

_REMEDY = "Go back to the weights that wrote the stored answers, or choose another output."


def require_same_files(store: AnswerStore, key: str, location: str) -> None:
    """`key` is the teacher's model_path. Weights that are not on this machine are not compared."""
    try:
        files = fingerprint(weight_files(location))
    except (BadFiles, OSError, ValueError):
        return
    if files and store.as_first_noted(key, files) != files:
        raise UserError(f"{key}={location} holds other weights than when the stored answers were written. {_REMEDY}")


def require_same_server(store: AnswerStore, key: str, url: str, identity: Identity) -> None:
    """`key` is the teacher's url. The server may have moved, or have another name for the model."""
    if not identity.probe_scores:
        return
    ids, scores = store.as_first_noted(key, (identity.probe_ids, identity.probe_scores))
    if difference := identity.difference(replace(identity, probe_ids=ids, probe_scores=scores)):
        raise UserError(f"{key}={url} is not the teacher that wrote the stored answers: {difference}. {_REMEDY}")
