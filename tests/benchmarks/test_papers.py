"""The papers' benchmarks, on small made-up records in PhysioNet's own format."""

import argparse
import io
import os
import shutil
import tarfile
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

import icu_tasks
import paper
import physionet
import task_files
from offbeat.base.durations import HOUR
from offbeat_models.samples import SHAPE, Window, random_batch
from papers import variants
from papers.protocols import protocol_b

LEVELS = {"HR": 80, "Temp": 37, "Urine": 900}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Set a is a tarball, set b a zip file and set c a folder."""
    folder, rng = tmp_path_factory.mktemp("physionet"), np.random.default_rng(0)
    for record in range(60):
        lines = ["Time,Parameter,Value", f"00:00,RecordID,{140000 + record}", "00:00,Age,54", "00:00,Height,-1"]
        for minute in np.sort(rng.choice(np.arange(1, 2880), 90, replace=False)):
            for name, level in LEVELS.items():
                lines.append(f"{minute // 60:02}:{minute % 60:02},{name},{level * rng.normal(1, 0.02):.2f}")
        path = folder / physionet.SETS[record // 20] / f"{140000 + record}.txt"
        path.parent.mkdir(exist_ok=True)
        path.write_text("\n".join([*lines, "48:00,,1.5", ""]))
    for name, form in (("set-a", "gztar"), ("set-b", "zip")):
        shutil.make_archive(folder / name, form, folder, name)
        shutil.rmtree(folder / name)
    return folder


@pytest.fixture(scope="module")
def task(published, tmp_path_factory):
    return task_files.make(argparse.Namespace(physionet=published, work=tmp_path_factory.mktemp("work")), "icu-24h")


def test_the_publishers_files_are_read_packed_or_not(published):
    lines = physionet.read(published)
    assert lines["entity"].n_unique() == 60
    assert lines.head(2).rows() == [("140000", 0, "Age", 54), ("140000", 0, "Height", -1)]
    assert lines.row(-1) == ("140059", 2880, "", 1.5)


@pytest.mark.parametrize(
    ("text", "cause"), [(b"Time,Parameter,Value\n00:07,HR\n", "00:07,HR"), (b"", "does not start")]
)
def test_a_broken_record_or_a_missing_set_is_named(published, tmp_path, text, cause):
    with pytest.raises(SystemExit, match="has no set-a"):
        physionet.read(tmp_path)
    shutil.copytree(published, tmp_path, dirs_exist_ok=True)
    with tarfile.open(tmp_path / "set-a.tar.gz", "w:gz") as archive:
        member = tarfile.TarInfo("set-a/1.txt")
        member.size = len(text)
        archive.addfile(member, io.BytesIO(text))
    with pytest.raises(SystemExit, match=cause):
        physionet.read(tmp_path)


def test_protocol_b_has_one_boundary_and_three_target_rows(published):
    protocol = protocol_b(physionet.read(published))
    splits = protocol.train, protocol.validation, protocol.test
    assert [stays.history["entity"].n_unique() for stays in splits] == [49, 5, 6]
    assert protocol.scales["variable"].to_list() == list(LEVELS)
    for stays in splits:
        assert stays.history["time"].max() == 34 * HOUR < stays.asked["time"].min()
        assert set(stays.asked.group_by("entity").agg(pl.col("time").n_unique())["time"]) == {3}


RUNS = [["best"], ["gru-d"], ["reimts-mtan", "--served"], ["kafnet"]]
RUNS += [["kafnet", "--ablation", name] for name in variants.KAFNET_ABLATIONS]
RUNS += [["reimts-grafiti", *(["--ablation", name] if name else [])] for name in (None, *variants.REIMTS_ABLATIONS)]


def test_each_variant_answers_every_query_in_its_own_way(published, task, tmp_path):
    scores, lines = [], physionet.read(published)
    for run in RUNS:
        paper.run(paper.parse([str(task), "-o", str(tmp_path / "out.parquet"), "--epochs", "1", "--model", *run]))
        answers = pl.read_parquet(tmp_path / "out.parquet")
        assert answers.drop("value").equals(pl.read_parquet(task / "queries.parquet"))
        assert answers["value"].is_finite().sum() == len(answers)
        scores.append(icu_tasks.score(lines, "icu-24h", answers)["mse_e3"])
    assert len(set(scores)) == len(RUNS)


@pytest.mark.parametrize("run", [["kafnet"], ["reimts-grafiti"], ["kafnet", "--served"]], ids=" ".join)
def test_training_comes_close_to_the_best_that_these_records_allow(published, task, tmp_path, run):
    """Each value is its variable's level and noise, so nothing can do much better than to say the level."""
    lines, output = physionet.read(published), tmp_path / "out.parquet"
    paper.run(paper.parse([str(task), "-o", str(output), "--epochs", "25", "--rate", "0.01", "--model", *run]))
    answers = pl.read_parquet(output)
    levels = answers.with_columns(value=pl.col("variable").replace_strict(LEVELS, default=1.5, return_dtype=pl.Float64))
    found, best = (icu_tasks.score(lines, "icu-24h", one)["mse_e3"] for one in (answers, levels))
    assert 0.9 * best < found < 1.1 * best


def test_each_of_kafnets_ablations_removes_what_it_says():
    batch = random_batch(SHAPE, [Window(seed) for seed in range(3)])
    changes = {
        "no-cpa": {"cell_row": 2 * batch.cell_row},  # as if other variables had been read in between
        "no-preconv": {"cell_row": 2 * batch.cell_row},
        "no-tnorm": {"span": batch.span / 2},
        "no-tka": {"span": batch.span / 2},
        "no-fla": {"cell_value": batch.cell_value + 3 * (batch.series_variable[batch.cell_series()] != 0)},
    }
    batch = replace(batch, query_variable=0 * batch.query_variable)
    for ablation, change in changes.items():
        moved = []
        for name in (None, ablation):
            torch.manual_seed(0)
            model = variants.kafnet(SHAPE, 16, 1, name)
            moved.append(float((model(replace(batch, **change)) - model(batch)).abs().max().detach()))
        assert moved[1] < 1e-6 < 1e-5 < moved[0], ablation


def test_each_of_reimtss_ablations_changes_what_it_says():
    batch = random_batch(SHAPE, [Window(0, rows=40, density=1)])
    pyramids = {
        name: variants.PointReIMTS(SHAPE, "grafiti", [0.5], 8, 1, name).pyramid
        for name in (None, *variants.REIMTS_ABLATIONS)
    }
    rows = {name: pyramid.levels(batch)[1].row_start.diff().tolist() for name, pyramid in pyramids.items()}
    assert (rows["unsplit"], rows["by-count"], sum(rows[None]), rows[None] != [20, 20]) == ([40], [20, 20], 40, True)
    parent = torch.randn(3, 8)
    assert torch.equal(pyramids["addition"].fusions[0](parent), parent)
    assert not pyramids["no-fusion"].fusions[0](parent).any()


def test_reported_errors_are_those_of_the_written_answers(published, tmp_path):
    output = tmp_path / "out.parquet"
    arguments = [published, "--protocol", "b", "--model", "reimts-grafiti", "--epochs", 2, "-o", output]
    result, protocol = paper.run(paper.parse([*map(str, arguments)])), protocol_b(physionet.read(published))
    rows = pl.read_parquet(output).join(protocol.test.asked, on=["entity", "time", "variable"], suffix="_actual")
    miss = rows.join(protocol.scales, on="variable").select(
        (pl.col("value") - pl.col("value_actual")) / pl.col("scale")
    )
    assert result["test"] == pytest.approx([(miss["value"] ** 2).mean(), miss["value"].abs().mean()], rel=1e-4)


@pytest.mark.skipif("OFFBEAT_DATA" not in os.environ, reason="needs the accuracy tasks: set OFFBEAT_DATA")
@pytest.mark.parametrize("name", ["icu-24h", "icu-rolling"])
def test_tasks_made_from_physionet_equal_the_reference_ones(name, tmp_path):
    parser = argparse.ArgumentParser()
    task_files.add_arguments(parser)
    options = parser.parse_args(["--work", str(tmp_path / "reference")])
    reference, lines = task_files.make(options, name), physionet.read(task_files.physionet_source(options))
    icu_tasks.make(lines, name, tmp_path)
    for file in ("train.parquet", "stream.parquet", "queries.parquet"):
        assert_frame_equal(pl.read_parquet(tmp_path / file), pl.read_parquet(reference / file))
    assert (tmp_path / "offbeat.toml").read_text() == (reference / "offbeat.toml").read_text()
    value = pl.col("actual").mean().over("variable")
    guesses = icu_tasks.split(lines, name)[2].select(*icu_tasks.QUERY, value=value, lower=value - 9, upper=value + 5)
    guesses.write_parquet(tmp_path / "guesses.parquet")
    expected = task_files.score(options, name, tmp_path / "guesses.parquet")
    repeated = {key: expected[key] for key in expected if key != "variables" and "unusual" not in key}
    assert icu_tasks.score(lines, name, guesses) == repeated
