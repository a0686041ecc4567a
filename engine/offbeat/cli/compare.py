"""`offbeat compare`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl

from offbeat.backtest.comparison import SEED_MARGIN, Comparison, compared
from offbeat.backtest.findings import naive_rival
from offbeat.backtest.scores import Kinds
from offbeat.backtest.wording import counted, difference, rule_results
from offbeat.base.errors import UsageError
from offbeat.base.terminal import printable
from offbeat_connectors.files.writing import RESULTS, SUMMARY, is_result

LISTED = 10  # variables, of each pair


def compare(folders: Sequence[Path]) -> None:
    if len({folder.resolve() for folder in folders}) < max(len(folders), 2):
        raise UsageError("give two or more different folders, each written by `offbeat backtest`")
    runs, kinds = {}, dict[str, Any]()
    rules: dict[str, dict[str, Any]] = {}
    for folder in folders:
        if not (is_result(folder / SUMMARY) and is_result(folder / RESULTS[0])):
            raise UsageError(f"{folder} does not hold the results of `offbeat backtest`")
        runs[str(folder)] = pl.scan_parquet(folder / RESULTS[0], glob=False)
        if "actual" not in runs[str(folder)].collect_schema():
            raise UsageError(f"{folder} is from an earlier release, and lacks the readings; run that backtest again")
        summary = json.loads((folder / SUMMARY).read_bytes())
        rules[str(folder)] = summary.get("alerts", {})
        for name, own in summary["variables"].items():
            # Where one run declares a kind and another does not, all are scored by it, whichever comes first.
            kinds[name] = max(own, kinds.get(name, own), key=lambda one: (one["kind"] != "level", repr(one)))
    for line in chain(_lines(compared(runs, kinds), kinds), _rule_lines(rules)):
        print(printable(line, 2000))


def _lines(found: Comparison, kinds: Kinds) -> Iterator[str]:
    winner = found.winner()
    yield f"{winner} is the best, by more than noise." if winner else "There is no clear winner."
    if found.unlike:
        yield f"Left out, since the runs had other readings or units of them: {', '.join(found.unlike)}."
    yield f"On the same {counted(found.scores, 'forecast')} of {counted(found.entities, 'entity', 'entities')}:"
    for name, own in found.against_persistence.items():
        more = f" {counted(found.left_out[name], 'other forecast')} of its own are left out." * bool(
            found.left_out[name]
        )
        yield f"  {name} has {difference(own.overall, naive_rival(own, kinds)) if own else 'no ratio to give'}.{more}"
    for (one, other), own in found.pairs.items():
        yield ""
        if own is None:
            yield f"{one} and {other} cannot be told apart."
            continue
        noise = f"within what luck or another seed can do: the interval must clear {SEED_MARGIN:.0%}"
        verdict = "more than noise" if found.side(one, other) else noise
        yield f"{one} has {difference(own.overall, other)}. That is {verdict}."
        differing = sorted(
            (pair for pair in own.each.items() if pair[1].side(SEED_MARGIN)), key=lambda pair: -pair[1].ratio
        )
        for variable, ratio in differing[:LISTED] if found.side(one, other) else ():
            yield f"  {variable}: {difference(ratio, other)}"


def _rule_lines(runs: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    """Sets side by side what each run's summary says of the rules of one name."""
    for rule in sorted({rule for rules in runs.values() for rule in rules}):
        yield ""
        yield f"Alert {rule}:"
        grounds = set()
        for name, rules in runs.items():
            if rule not in rules:
                yield f"  {name} has no such rule, or no readings for it."
            elif "notices" not in (found := rules[rule])["rule"]:
                yield f"  {name} is from an earlier release, which counted otherwise; run that backtest again."
            else:
                yield " ".join(rule_results(f"  {name}", found))
                grounds.add((found.get("onsets"), found.get("first_onsets"), f"{found['entity_days']:.2g}"))
        if len(grounds) > 1:
            yield "  They watched different times, entities or thresholds, so their counts are not like for like."
