"""`verl-opd compare` on folders with real configs: its arms, means, cautions and costs, and bad input."""

import csv
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.report.test_browser import CHROMIUM, IMAGE, SCRIPT, loaded_in_chromium
from tests.support.made_up_runs import KL, MadeUpRuns, add_steps
from tests.support.runs import ACTOR, LOSS, TEACHER
from tests.support.tiny_models import make_prompts, save_prompts
from verl_opd.cli.main import main
from verl_opd.comparison.reading import read_runs

JSD = f"{LOSS}.loss_mode=jsd"
RELEASED = Path(__file__).parents[1] / "e2e" / "released"


@pytest.fixture(scope="module")
def run(tiny):
    return MadeUpRuns(tiny)


@pytest.fixture
def compare(tmp_path, capsys):
    def compare_runs(*arguments):
        capsys.readouterr()
        table, page = tmp_path / "out" / "arms.csv", tmp_path / "out" / "arms.html"
        assert main(["compare", *map(str, arguments), "--csv", str(table), "--html", str(page)]) == 0
        rows = {row["arm"]: row for row in csv.DictReader(table.read_text().splitlines())}
        return SimpleNamespace(rows=rows, printed=capsys.readouterr().out, page=page, table=table)

    return compare_runs


def numbers(row, *columns):
    return [float(row[column]) for column in columns]


def test_two_objectives_on_three_seeds_are_two_arms(run, compare, tmp_path):
    for seed, (first, second) in enumerate([(0.5, 0.2), (0.6, 0.21), (0.7, 0.22)]):
        run(tmp_path / f"a{seed}", first, seed=seed)
        run(tmp_path / f"b{seed}", second, JSD, seed=seed, changes={"trainer.save_freq": seed, "trainer.quiet": True})
    found = compare(tmp_path)
    assert list(found.rows) == ["distillation_loss.loss_mode=jsd", "distillation_loss.loss_mode=reverse_kl"]
    expected = [3, 0.6, 0.351586, 0.848414, 4]
    assert numbers(
        found.rows["distillation_loss.loss_mode=reverse_kl"], "seeds", "mean", "low", "high", "step"
    ) == pytest.approx(expected, abs=1e-6)
    assert "=jsd] is lower than [distillation_loss.loss_mode=reverse_kl] by 0.39, which is more than" in found.printed
    assert "were validated" not in found.printed and "Passed over" not in found.printed
    assert "may be noise: add seeds" in compare(*(tmp_path / name for name in ("a0", "a2", "b0", "b1"))).printed
    assert "cannot rank them" in compare(tmp_path, "--metric", "actor/distillation/loss").printed


@pytest.mark.parametrize(
    ("overrides", "names"),
    [
        (("algorithm=opd_pg",), ["algorithm=opd", "algorithm=opd_pg"]),  # nor its rate, nor its loss
        (("data.max_response_length=12",), ["max_response_length=10", "max_response_length=12"]),  # nor verl's copies
        (
            ("trainer.n_gpus_per_node=2", "+data.note=x"),
            ["trainer.n_gpus_per_node=1, note=null", "trainer.n_gpus_per_node=2, note=x"],
        ),
    ],
)
def test_an_arm_is_named_by_what_was_asked(run, compare, tmp_path, overrides, names):
    assert list(compare(run(tmp_path / "a", 0.1), run(tmp_path / "b", 0.2, *overrides)).rows) == names


def test_an_engines_own_defaults_are_not_in_its_name(run, compare, tmp_path):
    folders = [run(tmp_path / engine, 0.1, f"model_engine={engine}") for engine in ("dp", "megatron")]
    assert list(compare(*folders).rows) == ["model_engine=dp", "model_engine=megatron"]


def test_a_rate_that_was_typed_is_the_arm_of_the_same_rate_by_default(run, compare, tmp_path):
    found = compare(run(tmp_path / "a", 0.1), run(tmp_path / "b", 0.2, f"{ACTOR}.optim.lr=1e-5", seed=2))
    assert numbers(found.rows["all runs"], "seeds", "mean") == pytest.approx([2, 0.15])


def test_a_users_code_counts_by_its_content(run, compare, tmp_path):
    for seed, (place, factor) in enumerate([("here", 1), ("there", 1), ("here", 2)]):
        (file := tmp_path / place / "mine.py").parent.mkdir(exist_ok=True)
        file.write_text(f"def weight(log_prob):\n    return {factor} + 0 * log_prob\n")
        guarded = run.guarded(f"algorithm.token_weight.fn={file}:weight")
        run(tmp_path / "runs" / str(seed), seed / 10, seed=seed, guarded=guarded)
    seeds = {name: row["seeds"] for name, row in compare(tmp_path / "runs").rows.items()}
    assert seeds == {f"token_weight.fn=here/mine.py:weight (version {n})": count for n, count in ((1, "2"), (2, "1"))}


def test_a_seed_or_a_folder_that_is_given_twice_counts_once(run, compare, tmp_path):
    first, _ = run(tmp_path / "a", 0.1), run(tmp_path / "b", 0.3)
    (tmp_path / "link").symlink_to(first)
    found = compare(first, tmp_path / "link", tmp_path / "b", run(tmp_path / "c", 0.9, JSD))
    row = found.rows["distillation_loss.loss_mode=reverse_kl"]
    assert (row["seeds"], float(row["mean"]), row["low"], row["high"]) == ("1", pytest.approx(0.2), "", "")
    assert "link was given twice" in found.printed and "a and b have the same seeds" in found.printed
    assert "may be noise: one seed" in found.printed


def test_unequal_last_steps_are_not_averaged(run, compare, tmp_path):
    run(tmp_path / "a", 0.1)
    add_steps(run(tmp_path / "b", 0.3, seed=2, steps=3), [4], None)  # its last validation gave nothing
    run(tmp_path / "c", 0.9, JSD)
    found = compare(tmp_path)
    assert numbers(found.rows["distillation_loss.loss_mode=reverse_kl"], "step", "mean") == pytest.approx([2, 0.4])
    assert "Later values of a are left out" in found.printed and "of different steps, from 2 to 4" in found.printed


def test_only_the_launches_that_trained_make_the_arm(run, compare, tmp_path):
    run(tmp_path / "plain", 0.1)
    for seed, (name, overrides) in enumerate([("resumed", ()), ("changed", (JSD,))], 2):
        run(tmp_path / name, 0.1, seed=seed, steps=3, changes={"trainer.total_training_steps": 3})
        run.launch(tmp_path / name, *overrides, seed=seed, step=2)
        add_steps(tmp_path / name, [3, 4], 0.1 * seed)
    run.launch(tmp_path / "plain", JSD, seed=9, step=4)  # it found nothing left to do
    assert {name: row["runs"] for name, row in compare(tmp_path).rows.items()} == {
        "distillation_loss.loss_mode=reverse_kl": "plain, resumed",
        "distillation_loss.loss_mode=reverse_kl then jsd from step 3": "changed",
    }


def test_seeds_that_part_only_at_a_resume_are_named(run, compare, tmp_path):
    for seed in (1, 2):
        run.launch(run(tmp_path / str(seed), 0.1, steps=2), seed=seed, step=2)
        add_steps(tmp_path / str(seed), [3, 4], 0.1)
    printed = compare(tmp_path).printed
    assert "began with one seed" in printed and "Every seed of [all runs] has the same value" in printed


def test_costs_count_each_step_once_on_its_launchs_devices_and_without_given_answers(run, tmp_path):
    run(tmp_path, 0.1, steps=3)
    more = {"trainer.n_gpus_per_node": 4, "distillation.nnodes": 1, "distillation.n_gpus_per_node": 2}
    run.launch(tmp_path, step=2, changes=more)
    add_steps(tmp_path, [3], 0.1, **{"off_policy/share": 1.0})
    add_steps(tmp_path, [4], 0.1, **{"off_policy/share": 0.25, "response_length/mean": 5.0})
    ((found,), _) = read_runs([tmp_path], None)
    assert list(found.costs["sampled tokens"].values()) == [0, 80, 160, 160, 160 + 6 * 5]
    assert list(found.costs["device hours"].values()) == pytest.approx([0, 0.1, 0.2, 0.8, 1.4])


def test_other_validation_prompts_are_named_and_a_seeds_draw_is_none(run, compare, tmp_path):
    some = {"data.val_max_samples": 4, "data.shuffle": True}
    folders = [run(tmp_path / f"a{seed}", 0.1, seed=seed, changes=some) for seed in (1, 2)]
    assert "were validated" not in compare(*folders).printed
    drawn = run(tmp_path / "b", 0.1, changes=some | {"data.seed": 5})
    assert "on different prompts, so their scores may not be comparable. They differ in data.seed" in (
        compare(*folders, drawn).printed
    )
    other = save_prompts(tmp_path / "other.parquet", make_prompts(8, seed=1))
    found = compare(run(tmp_path / "c", 0.1), run(tmp_path / "d", 0.1, f"data.val_files={other}"))
    assert all("on different prompts" in text for text in (found.printed, found.page.read_text()))


def without_line(file, number):
    lines = file.read_text().splitlines(keepends=True)
    file.write_text("".join([*lines[:number], lines[number][:20] + "\n", *lines[number + 1 :]]))


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (lambda folder: without_line(folder / "steps.jsonl", 3), "is unfinished: it has done 3 of 4 steps"),
        (lambda folder: (folder / "steps.jsonl").unlink(), "is unfinished: it has done 0 of 4 steps"),
        (lambda folder: add_steps(folder, [4], 0.1, **{"training/weights_diverged": 1.0}), "diverged in step 4"),
        (lambda folder: without_line(folder / "steps.jsonl", 1), "no readable record of step 2"),
        (lambda folder: without_line(folder / "launches.jsonl", 0), "is damaged: launches.jsonl"),
        (lambda folder: (folder / "launches.jsonl").write_text('{"version": 1, "config": 3}'), "did not write"),
        (lambda folder: (folder / "steps.jsonl").write_text('{"version": 7}'), "has format version 7"),
        (lambda folder: add_steps(folder, range(1, 5), math.nan), f"ends with {KL}=nan"),
        (lambda folder: ((folder / "steps.jsonl").unlink(), add_steps(folder, range(1, 5), None)), "lacks the metric"),
        (shutil.rmtree, "is not a folder"),
    ],
)
def test_a_bad_run_is_named_and_passed_over(run, compare, tmp_path, capsys, spoil, why):
    spoil(bad := run(tmp_path / "bad", 9.0, seed=2))
    found = compare(bad, run(tmp_path / "good", 0.1))
    (line,) = [line for line in found.printed.splitlines() if line.startswith("Passed over")]
    assert "bad" in line and why in line and why in found.page.read_text()
    assert numbers(found.rows["all runs"], "seeds", "mean") == [1, 0.1]
    assert main(["compare", str(bad), "--metric", KL]) == 1 and why in capsys.readouterr().err


def test_a_run_whose_epochs_ran_out_is_finished(run, compare, tmp_path):
    run(tmp_path / "a", 0.1, changes={"trainer.total_training_steps": 9, "verl_opd.last_step": 4})
    earlier = {"trainer.total_training_steps": 9, "trainer.total_epochs": 2}
    for step in range(1, 5):
        add_steps(tmp_path / "b", [step], 0.1, **{"training/epoch": (step - 1) // 2})
    run.launch(tmp_path / "b", seed=2, changes=earlier)
    assert "Passed over" not in compare(tmp_path).printed


def test_a_misspelt_metric_and_an_unwritable_file_are_errors(run, tmp_path, capsys):
    folder = str(run(tmp_path / "a", 0.1))
    assert main(["compare", folder, "--metric", "teacher_kl"]) == 1 and f"has is {KL}." in capsys.readouterr().err
    assert main(["compare", folder, "--csv", folder]) == 1 and "another file with --csv" in capsys.readouterr().err
    assert main(["compare", folder]) == 0 and (tmp_path / "a" / "compare.html").exists()


def test_no_secret_is_shown_and_no_formula_is_written(run, compare, tmp_path):
    for seed, name in enumerate(["=1+1", "@SUM(A1);-2\x1b[2J"]):
        secrets = {
            "reward.reward_kwargs.api_key": f"hush-{seed}",
            "reward.sandbox_fusion.url": f"https://me:hush@box{seed}/hush?key=hush",
            "ray_kwargs.ray_init.runtime_env.env_vars.JUDGE": f"hush-{seed}",
            f"{TEACHER}.url": f"http://node{seed}:8000",
        }
        changes = secrets | {"-cmd": seed, "verl_opd.typed": [*secrets, "-cmd"]}
        run(tmp_path / "runs" / name, seed + 0.5, seed=seed, changes=changes)
    found = compare(tmp_path / "runs")
    assert all("hush" not in text for text in (found.printed, found.table.read_text(), found.page.read_text()))
    assert next(iter(found.rows)) == "sandbox_fusion.url=https://box0, JUDGE=… (version 1), -cmd=0"
    assert [row["runs"] for row in found.rows.values()] == ["'=1+1", r"'@SUM(A1);-2\x1b[2J"]
    assert "\x1b" not in found.printed and "leave out the server of a teacher" in found.page.read_text()


def test_the_folders_of_earlier_releases_compare(run, compare, tmp_path):
    for name in ("b0331f3", "format_1", "format_1_torch_2.11"):
        shutil.unpack_archive(RELEASED / f"{name}.tar.gz", tmp_path / name)
    folders = tmp_path / "b0331f3/checkpoints/verl_opd/opd", tmp_path / "format_1", tmp_path / "format_1_torch_2.11"
    found = compare(*folders, run(tmp_path / "today", 0.1), "--metric", KL)
    assert [float(row["mean"]) for row in found.rows.values()] == pytest.approx([0.1, 0.5505262, 0.576624])
    assert all(setting in list(found.rows)[2] for setting in ("algorithm=opd_pg", "loss_mode=jsd", "lr=0.003"))
    assert "3. algorithm=opd_pg" in found.printed and "[arm 1] is lower than [arm 3]" in found.printed
    assert "Passed over" not in found.printed and "has no record" not in found.page.read_text()
    assert "The last value of val-core/words/acc/mean@1" in compare(*folders).printed


@pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
def test_in_a_browser_the_page_has_its_curves_and_names_stay_text(run, compare, tmp_path):
    for seed, name in enumerate([IMAGE, "b", "c", "d"]):
        changes = {"data.note": SCRIPT if seed < 2 else None, "verl_opd.typed": ["data.note"]}
        run(tmp_path / "runs" / name, seed / 10, seed=seed, changes=changes)
    document = loaded_in_chromium(compare(tmp_path / "runs", tmp_path / SCRIPT).page, tmp_path / "profile")
    assert {IMAGE, f"note={SCRIPT}", "0.05", "0.25", "steps", "sampled tokens", "device hours"} <= set(document.texts)
    dots = {
        "note=null: 0.25 at steps 4",
        "note=null: 0.25 at sampled tokens 320",
        "note=null: 0.25 at device hours 0.4",
    }
    assert dots <= set(document.texts) and not document.tags & {"script", "img"} and "ran" not in document.ids
