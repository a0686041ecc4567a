"""What import-linter's layers leave unsaid."""

import importlib
import re
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

from offbeat_errors import OffbeatError

ROOT = Path(__file__).parent.parent
PACKAGES = ("offbeat", "offbeat_models", "offbeat_connectors")


def test_no_modules_import_each_other_in_a_cycle():
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    edges = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(edges).static_order())) == len(edges) > 150


def test_few_modules_lie_loose_and_the_map_names_every_folder():
    assert len(list((ROOT / "engine/offbeat").glob("*.py"))) <= 10
    folders = {
        path.parent.name for top in ("engine", "models", "connectors") for path in (ROOT / top).glob("*/**/__init__.py")
    }
    named = set(re.findall(r"(\w+)/", (ROOT / "docs/code.md").read_text(encoding="utf-8")))
    assert folders <= named


@pytest.mark.parametrize(
    "name",
    [
        "offbeat.UsageError",
        "offbeat.base.errors.StateError",
        "offbeat_models.ModelError",
        "offbeat_connectors.errors.Outage",
    ],
)
def test_every_error_has_one_root(name):
    module, _, error = name.rpartition(".")
    assert issubclass(getattr(importlib.import_module(module), error), OffbeatError)
