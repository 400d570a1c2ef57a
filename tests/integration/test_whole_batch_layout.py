"""What the driver makes of a batch's rows for a function, without any model."""

import random

import pytest
import torch
from transfer_queue import KVBatchMeta

from tests.support.batches import training_loss
from tests.support.whole_steps import as_batch
from verl_opd.errors import UserError
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.driver import row_fields, whole_batch

NAN = float("nan")


@pytest.fixture
def spec_for(tmp_path):
    def make(fields, slot="weight", scope="batch"):
        (tmp_path / "mine.py").write_text(f"mine = lambda {fields}: 1")
        named = f"algorithm.token_{slot}.fn={tmp_path}/mine.py:mine", f"algorithm.token_{slot}.scope={scope}"
        return training_loss(*named, "actor_rollout_ref.rollout.n=3").spec

    return make


def row(uid, reward, response=(5,), prompt=1, mask=None, given=0, level=0):
    tensors = {"prompts": [prompt], "responses": response, "loss_mask": mask or [1] * len(response)}
    tensors |= {"rm_scores": [0.0] * (len(response) - 1) + [reward], batch_layout.GIVEN: [given]}
    return {name: torch.tensor(values) for name, values in tensors.items()} | {"uid": uid, "level": level}


def fields_of(rows, spec):
    keys = list(rows)
    batch = KVBatchMeta(keys=keys, tags=[{"is_padding": key.startswith("filler")} for key in keys])
    return row_fields.row_fields(as_batch(list(rows.values()), keys), batch, spec)


def results_of(rows, spec, call):
    keys, data = list(rows), as_batch(list(rows.values()), list(rows))
    data.update(fields_of(rows, spec))
    live = {key: each["responses"][each["loss_mask"].bool()] for key, each in rows.items() if each["loss_mask"].any()}
    from_ranks = {key: {"tokens": tokens, "mask": tokens >= 0} for key, tokens in live.items()}
    (stored,) = whole_batch.results(data, keys, from_ranks, spec, lambda _, inputs: call(inputs)).values()
    return {key: values.tolist() for key, values in zip(keys, stored.unbind(), strict=True)}


def test_an_episode_counts_once_in_its_group_and_a_failed_one_is_nan(spec_for):
    rows = {"a_2_0": row("a", 0.5), "a_0_0": row("a", 1.0), "a_0_1": row("a", 1.0), "b_0_0": row("b", 0.0, given=1)}
    rows["filler_7_0"] = row("filler", 0.0, mask=[0])
    (found,) = fields_of(rows, spec_for("group_rewards")).values()
    torch.testing.assert_close(found, torch.tensor([[1, NAN, 0.5]] * 3 + [[NAN] * 3] * 2), equal_nan=True)


@pytest.mark.parametrize(("cell", "value"), [(True, True), (3, 3), (0.5, 0.5), ("3", 3.0), ("FALSE", False)])
def test_a_column_keeps_its_kind(spec_for, cell, value):
    (found,) = fields_of({"a_0_0": row("a", 0.0, level=cell)}, spec_for("row_level")).values()
    torch.testing.assert_close(found, torch.tensor([[value]]))


def test_a_cell_that_the_guards_could_not_see_stops_the_run(spec_for):
    with pytest.raises(UserError, match="in the column level, but a row has 'hard'"):
        fields_of({"a_0_0": row("a", 0.0), "b_0_0": row("b", 0.0, level="hard")}, spec_for("row_level"))


def test_a_run_that_names_none_fetches_and_stores_nothing():
    spec = training_loss().spec
    assert row_fields.sources(spec) == [] and fields_of({"a_0_0": row("a", 0.0)}, spec) == {}


@pytest.mark.parametrize("seed", range(5))
def test_even_a_function_of_places_does_not_depend_on_order_names_or_filling(spec_for, seed):
    """Two groups share a prompt, and some answers have holes."""
    rng, spec = random.Random(seed), spec_for("tokens, group, reward")
    answers = [(group, number, rng.choices(range(9), k=rng.randint(2, 6))) for group in range(4) for number in range(3)]

    def by_answer(names, order, fillers):
        rows = {}
        for group, number, tokens in order:
            mask = [1, number % 2, 1, 1, 1, 1][: len(tokens)]
            rows[f"{names[group]}_{number}_0"] = row(names[group], float(number), tokens, group // 2, mask)
        rows |= {f"filler_{number}_0": row("filler", 0.0, mask=[0]) for number in range(fillers)}
        found = results_of(rows, spec, lambda x: x["tokens"].cumsum(0) + (100 * x["group"] + x["reward"])[:, None])
        return [found[f"{names[group]}_{number}_0"] for group, number, _ in answers]

    assert by_answer("wxyz", answers, 0) == by_answer("dbca", rng.sample(answers, len(answers)), 3)


def test_each_token_gets_its_own_result(spec_for):
    rows = {"a_0_0": row("a", 0.0, (7, 8, 9), mask=[1, 0, 1]), "b_0_0": row("b", 0.0, (4,), prompt=0)}
    assert results_of(rows, spec_for("tokens"), lambda x: x["tokens"] * 2.0) == {"a_0_0": [14, 0, 18], "b_0_0": [8]}


@pytest.mark.parametrize(
    ("fields", "slot", "rows"), [("reward", "weight", 1), ("mask", "advantage", 1), ("mask", "weight", 2)]
)
def test_a_given_answer_is_seen_only_where_it_has_all_fields(spec_for, fields, slot, rows):
    batch = {"a_0_0": row("a", 1.0), "b_0_0": row("b", 0.0, given=1)}
    assert results_of(batch, spec_for(fields, slot), lambda x: x["mask"] * len(x["mask"]))["a_0_0"] == [rows]
