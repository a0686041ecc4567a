"""Logging that keeps entities and values out. An unforeseen error's own text could quote them, so it is left out."""

import logging
import traceback
from typing import Any


def without_text(error: BaseException) -> str:
    """Where it was raised, and its type."""
    return "".join(["Traceback:\n", *traceback.format_tb(error.__traceback__), type(error).__name__])


class _Formatter(logging.Formatter):
    def formatException(self, ei: Any) -> str:
        return without_text(ei[1])


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("offbeat").setLevel(logging.INFO)
