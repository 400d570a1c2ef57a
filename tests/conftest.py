import gc
import importlib.util
import os
from types import SimpleNamespace

import pytest

from tests.support.launch_count import LaunchCount


def pytest_configure(config):
    config.pluginmanager.register(LaunchCount())
    config.option.loadscopereorder = False  # pytest_collection_modifyitems gives the order
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  (at Ray's 15, the other tests would starve training)
    if importlib.util.find_spec("omegaconf"):  # the head's tests also run where there is only torch
        importlib.import_module("tests.support.shortcuts").take_shortcuts()


def takes_turns(item):
    return bool(item.get_closest_marker("e2e") or item.get_closest_marker("stack"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Training runs take turns on one of xdist's workers. Other files stay whole, to share their fixtures."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("training" if takes_turns(item) else item.module.__name__))
    # The longest work goes first, so that the workers end together. xdist would go by the count of tests.
    items.sort(key=lambda item: (not takes_turns(item), item.path.parent.name not in ("e2e", "integration", "guards")))


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """A full collection of all that earlier files have loaded pauses every thread for a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Folders of tiny models, and a file of eight prompts."""
    from tests.support import tiny_models as make

    root = tmp_path_factory.mktemp("tiny")
    prompts = make.make_prompts(8)
    return SimpleNamespace(
        student=make.save_model(root / "student", seed=1),
        tied_student=make.save_model(root / "tied_student", seed=2, tie_word_embeddings=True),
        base_student=make.save_model(root / "base_student", seed=1, stop=make.BASE_STOP, chat_template=None),
        teacher=make.save_model(root / "teacher", seed=3, hidden_size=96),
        steady_teacher=make.save_steady_model(root / "steady_teacher", seed=5),
        padded_teacher=make.save_model(root / "padded_teacher", seed=4, vocab_size=make.VOCAB_SIZE + 32),
        # Deep enough for two virtual stages on each of two ranks.
        deep_student=make.save_model(root / "deep_student", seed=6, num_hidden_layers=4),
        deep_tied=make.save_model(root / "deep_tied", seed=7, num_hidden_layers=4, tie_word_embeddings=True),
        deep_teacher=make.save_model(root / "deep_teacher", seed=8, num_hidden_layers=4, hidden_size=96),
        moe_student=make.save_moe_model(root / "moe_student", seed=9),
        prompts=prompts,
        data=make.save_prompts(root / "prompts.parquet", prompts),
    )


@pytest.fixture(scope="session")
def spellers(tmp_path_factory):
    """Folders of tiny models with different tokenizers."""
    from tests.support.byte_models import save_all

    return save_all(tmp_path_factory.mktemp("spellers"))


@pytest.fixture(scope="session")
def warm(tmp_path_factory):
    from tests.support.runs import warm_python

    with warm_python(tmp_path_factory.mktemp("warm")) as python:
        yield python


@pytest.fixture(scope="session")
def warm_megatron(tmp_path_factory):
    """Has the stand-ins' release of Megatron loaded."""
    from tests.simulation.stand_ins import environment
    from tests.support.runs import warm_python

    with warm_python(tmp_path_factory.mktemp("warm"), environment.variables(megatron=True)) as python:
        yield python


@pytest.fixture(scope="session")
def start(tmp_path_factory, tiny, request):
    """Starts main_ppo on the CPU with the tiny student, teacher and prompts, unless overridden."""
    from tests.support.runs import TEACHER, TINY, Run

    runs = []

    def start_run(*overrides, folder=None, cold=False, env=None, simulate=None):
        paths = [f"actor_rollout_ref.model.path={tiny.student}", f"{TEACHER}.model_path={tiny.teacher}"]
        overrides = ["hardware=cpu", *TINY, *paths, f"data.train_files={tiny.data}", *overrides]
        warm = "warm_megatron" if "model_engine=megatron" in overrides else "warm"
        python = None if cold else request.getfixturevalue(warm)
        runs.append(Run(folder or tmp_path_factory.mktemp("run"), overrides, python, env, simulate))
        return runs[-1]

    yield start_run
    for run in runs:
        run.kill()


@pytest.fixture(scope="session")
def train(start):
    return lambda *overrides, **options: start(*overrides, **options).wait()
