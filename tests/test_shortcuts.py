"""The other tests copy and load configs through `support.shortcuts`, so those must be the same as OmegaConf's."""

import copy
import pickle

from omegaconf import DictConfig, ListConfig, OmegaConf

from tests.support.configs import config_with


def nodes_of(node):
    yield node
    if isinstance(node, DictConfig | ListConfig) and isinstance(content := node._content, dict | list):
        for child in content.values() if isinstance(content, dict) else content:
            assert child._parent is node
            yield from nodes_of(child)


def test_a_copy_equals_the_config_and_shares_nothing_with_it():
    config = config_with("recipe=sdpo")
    before, twin = pickle.loads(pickle.dumps(config)), copy.deepcopy(config)
    assert OmegaConf.to_container(twin, resolve=True) == OmegaConf.to_container(config, resolve=True)
    for ours, theirs in zip(nodes_of(twin), nodes_of(config), strict=True):
        assert type(ours) is type(theirs) and ours._metadata == theirs._metadata
        assert ours._metadata.flags is not theirs._metadata.flags
    twin.actor_rollout_ref.actor.optim.betas[0] = 0.1
    assert OmegaConf.is_struct(twin.data) and config == before != twin


def test_a_copy_of_a_section_still_follows_its_links():
    config = OmegaConf.create({"size": 1, "section": {"size": "${size}"}})
    section, config.size = copy.deepcopy(config.section), 2
    assert section.size == 2


def test_each_load_gives_a_config_of_its_own_from_the_files_present_text(tmp_path):
    (file := tmp_path / "config.yaml").write_text("rate: 1e-3")
    OmegaConf.load(file).rate = 5
    assert OmegaConf.load(file) == {"rate": 0.001}
    file.write_text("rate: 2e-3")
    assert OmegaConf.load(file) == {"rate": 0.002}
