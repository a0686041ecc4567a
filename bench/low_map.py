"""The rule "MAP likely below 65 within 2 hours" on the ICU stream, beside plain thresholds on the current value."""

import argparse
import json

import polars as pl

import task_files
from accuracy import offbeat, trained

RULE = {"variable": "MAP", "below": 65, "within": "2h"}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", default="icu-rolling")
    task_files.add_arguments(parser)
    options = parser.parse_args()
    folder = task_files.make(options, options.task)
    rules, output = {"at_50": RULE, "at_30": RULE | {"probability": 0.3}}, folder / "low-map"
    arguments = [folder / "stream.parquet", "-c", folder / "offbeat.toml", "-m", trained(folder, "default")[0]]
    offbeat({"ALERTS": json.dumps(rules)}, "backtest", *arguments, "-o", output)
    pl.read_parquet(output / "chances.parquet").filter(rule="at_50").write_parquet(chances := folder / "onsets.parquet")
    found = json.loads((output / "summary.json").read_text())["alerts"]
    print(
        json.dumps(
            found | ({} if options.physionet else task_files.score(options, options.task, chances, "onsets")), indent=2
        )
    )
