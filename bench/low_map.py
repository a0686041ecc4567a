"""The rule "MAP likely below 65 within 2 hours" on the ICU stream, beside plain thresholds on the current value."""

import argparse
import json

import task_files
from accuracy import offbeat, trained

RULE = {"variable": "MAP", "below": 65, "within": "2h"}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    task_files.add_arguments(parser)
    folder = task_files.make(parser.parse_args(), "icu-rolling")
    rules = {"at_50": RULE, "at_30": RULE | {"probability": 0.3}}
    arguments = [folder / "stream.parquet", "-c", folder / "offbeat.toml", "-m", trained(folder, "default")[0]]
    offbeat({"ALERTS": json.dumps(rules)}, "backtest", *arguments, "--frozen", "-o", folder / "low-map")
    print(json.dumps(json.loads((folder / "low-map" / "summary.json").read_text())["alerts"], indent=2))
