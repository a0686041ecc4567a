"""Times, in Chromium, the page with 10,000 entities and a report on 1,000 variables, and measures their length."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
from playwright.sync_api import sync_playwright

from deployment import Deployment, eventually

TABLES = (
    '[forecast]\nlookback = "24h"\nhorizons = ["1h", "4h"]\n[alerts.low]\nvariable = "v0"\nbelow = -2\nwithin = "1h"\n'
)


def readings(entities: int, variables: int, hours: int) -> pl.DataFrame:
    entity, variable, hour = np.indices((entities, variables, hours)).reshape(3, -1)
    rows = pl.DataFrame(
        {"e": entity, "v": variable, "h": hour, "value": np.random.default_rng(0).normal(size=len(hour))}
    )
    when = pl.lit(datetime.now(UTC) - timedelta(hours=hours - 1)) + pl.duration(hours="h")
    return rows.select("value", entity=pl.format("bed{}", "e"), variable=pl.format("v{}", "v"), time=when).sort("time")


def opened(browser, address: str, awaited: str) -> dict[str, float]:
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    began = time.monotonic()
    page.goto(address)
    page.wait_for_selector(awaited)
    seconds = round(time.monotonic() - began, 2)
    return {"seconds": seconds, "screens": round(page.evaluate("document.documentElement.scrollHeight") / 800, 1)}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (deployment := Deployment(None, "offbeat", folder := Path(scratch))).configure(TABLES)
        readings(5, 1000, 24).write_parquet(folder / "wide.parquet")
        command = [
            sys.executable,
            "-m",
            "offbeat",
            "backtest",
            "wide.parquet",
            "-c",
            deployment.config_file,
            "-o",
            "out",
        ]
        subprocess.run(command, cwd=folder, check=True)
        try:
            worker, rows = deployment.start(), readings(10_000, 5, 4)
            for part in rows.iter_slices(2000):
                worker.post(part.write_ndjson().encode())
            eventually(lambda: worker.metric("readings_total") == len(rows), "the readings")
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
                found = {"page": opened(browser, f"http://127.0.0.1:{worker.port}/", "tbody tr")}
                found["report"] = opened(browser, (folder / "out/report.html").as_uri(), "#conclusion")
        finally:
            deployment.close()
    print(json.dumps(found))


if __name__ == "__main__":
    main()
