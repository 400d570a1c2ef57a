"""The same results from OmegaConf and Python in less time: a launch pays these costs once, the tests 1,000 times."""

import abc
import copy
import functools
import gc
import importlib.metadata
import io
import os
import sys
from collections import defaultdict
from pathlib import Path

from omegaconf import AnyNode, DictConfig, ListConfig, Node, OmegaConf

from tests.support.warm_python import remember_parsed_interpolations

_PLAIN_NODES = {AnyNode, DictConfig, ListConfig}


@functools.cache
def take_shortcuts():
    gc.set_threshold(50_000)  # by default, each copy of a config sets off a dozen collections
    remember_parsed_interpolations()
    DictConfig.__deepcopy__ = ListConfig.__deepcopy__ = lambda node, memo: _copied(node, node._parent)
    OmegaConf.load = staticmethod(_remembering(OmegaConf.load))
    _check_instances_plainly(Node)
    version = functools.cache(lambda name, path, read=importlib.metadata.version: read(name))
    importlib.metadata.version = lambda distribution_name: version(distribution_name, tuple(sys.path))


class _WithoutVirtualSubclasses(abc.ABCMeta):
    __instancecheck__ = type.__instancecheck__


def _check_instances_plainly(node_class):
    """OmegaConf registers no virtual subclass, but pays for ABCMeta's search at each look-up of a key."""
    node_class.__class__ = _WithoutVirtualSubclasses
    for subclass in node_class.__subclasses__():
        _check_instances_plainly(subclass)


def _copied(node, parent):
    """As OmegaConf's deep copy, which takes every field of every leaf through `copy.deepcopy`."""
    if type(node) not in _PLAIN_NODES:
        twin = copy.deepcopy(node)
        twin.__dict__["_parent"] = parent
        return twin
    twin, metadata = object.__new__(type(node)), object.__new__(type(node._metadata))
    fields = metadata.__dict__ = node._metadata.__dict__.copy()
    fields["flags"], resolved = fields["flags"].copy(), fields["resolver_cache"]
    fields["resolver_cache"] = copy.deepcopy(resolved) if resolved else defaultdict(dict)
    state = twin.__dict__
    state.update(node.__dict__, _metadata=metadata, _parent=parent, _flags_cache=None)
    content = state.get("_content")
    if type(content) is dict:
        state["_content"] = {key: _copied(child, twin) for key, child in content.items()}
    elif type(content) is list:
        state["_content"] = [_copied(child, twin) for child in content]
    return twin


def _remembering(load):
    """By a file's text, so a file that has changed is parsed again."""
    parse = functools.cache(lambda text: load(io.StringIO(text)))

    def load_once(file_):
        text = Path(file_).read_text("utf-8") if isinstance(file_, str | os.PathLike) else file_.read()
        return copy.deepcopy(parse(text))

    return load_once
