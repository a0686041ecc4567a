"""The command line. `app` is its grammar, and the other modules do each command's work.

It may import anything, and does so late: `publish`, `models`, `init` and `check` never load torch.
"""

import os
import signal
import sys

from offbeat.base.garbage import collect_seldom
from offbeat.base.logs import start_logging, without_text
from offbeat_errors import OffbeatError


def main() -> None:
    if sys.argv[1:2] in (["run"], ["demo"]) and hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # before the slow imports; the service later reads its rules on it
    from offbeat.cli.app import app

    os.umask(0o077)  # models, forecasts and state describe people
    start_logging()
    collect_seldom()
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that drafts are cleared away
    try:
        app()
    except OffbeatError as error:
        sys.exit(f"offbeat: {error}")
    except Exception as error:
        sys.exit(without_text(error))
