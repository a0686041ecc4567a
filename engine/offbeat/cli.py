"""The command line's grammar. The work is in `commands`, imported late so that help and typos answer at once."""

import asyncio
import logging
import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import typer

from offbeat.errors import StateError, UsageError
from offbeat.logs import start_logging, without_text
from offbeat.settings import Settings

# Tracebacks stay plain: Rich's would print local variables, which hold readings.
app = typer.Typer(
    help="Streaming forecasts for irregular sensor feeds.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

File = Annotated[
    Path,
    typer.Argument(help="Readings: .csv, .tsv, .jsonl or .parquet, compressed or not, or a folder.", metavar="FILE"),
]
Config = Annotated[Path, typer.Option("--config", "-c", help="The settings file (TOML).")]
ModelDir = Annotated[Path | None, typer.Option("--model", "-m", help="A folder written by `offbeat train`.")]


class Feed(StrEnum):
    WEATHER = "weather"
    ICU = "icu"


@app.command()
def demo(
    feed: Annotated[Feed, typer.Argument(help="Real weather readings, or a simulated ward.")] = Feed.WEATHER,
    seconds: Annotated[float | None, typer.Option(min=0, help="Stop after replaying for this long.")] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="For the page, /metrics and the API.")] = 8750,
) -> None:
    """Run the whole engine with no broker, and watch its forecasts."""
    from offbeat.demo.run import run_demo

    run_demo(feed.value, seconds, port)


@app.command()
def feed(
    config: Config,
    beds: Annotated[int, typer.Option(min=1, max=500)] = 12,
    speed: Annotated[float, typer.Option(min=1, help="Times real time.")] = 600,
    seconds: Annotated[float | None, typer.Option(min=0, help="Stop after this long.")] = None,
) -> None:
    """Send a simulated ward to the input topic, to try a deployment."""
    settings = Settings.load(config)
    from offbeat.demo.feed import feed

    asyncio.run(feed(settings, beds, speed, seconds))


@app.command()
def init(
    file: File,
    timezone: Annotated[str | None, typer.Option(help='For times with no offset, such as "Europe/Paris".')] = None,
    time_format: Annotated[str | None, typer.Option(help='Such as "%d/%m/%Y %H:%M".')] = None,
    decimal: Annotated[str | None, typer.Option(help='"," or ".".')] = None,
    encoding: Annotated[str | None, typer.Option(help='Such as "cp1252".')] = None,
) -> None:
    """Print settings inferred from a sample of readings."""
    from offbeat.onboarding.proposal import propose

    given = {"timezone": timezone, "time_format": time_format, "decimal": decimal, "encoding": encoding}
    text, doubts = propose(file, {key: setting for key, setting in given.items() if setting})
    sys.stdout.buffer.write(text.encode())
    for doubt in doubts:
        print(doubt, file=sys.stderr)


@app.command()
def check(
    config: Config,
    file: Annotated[Path | None, typer.Argument(help="Default: the live sources.", metavar="[FILE]")] = None,
    seconds: Annotated[float, typer.Option(min=0.1, help="How long to listen to MQTT.")] = 10,
) -> None:
    """Show what would be understood and rejected in a sample of the input. Commits nothing."""
    settings = Settings.load(config)
    from offbeat.onboarding.check import check

    if not asyncio.run(check(settings, file, seconds)):
        raise UsageError("no reading was understood")


@app.command()
def run(config: Config, model: ModelDir = None) -> None:
    """Serve forecasts, with Kafka or with a journal of its own."""
    _limit_threads()
    settings = Settings.load(config)
    logging.getLogger("offbeat").setLevel(settings.log_level.upper())
    from offbeat import commands

    commands.run(settings, model)


@app.command()
def publish(
    file: File,
    config: Config,
    speed: Annotated[float | None, typer.Option(help="Times real time. Default: as fast as possible.")] = None,
) -> None:
    """Send a file of readings to the input topic, in time order."""
    if speed is not None and not speed > 0:
        raise UsageError("--speed must be above 0; leave it out to send as fast as possible")
    settings = Settings.load(config)
    from offbeat import commands

    commands.publish(file, settings, speed)


@app.command()
def train(
    file: File, config: Config, output: Annotated[Path, typer.Option("--output", "-o", help="The model's folder.")]
) -> None:
    """Fit a model to a file of readings."""
    settings = Settings.load(config)
    from offbeat import commands

    commands.train(file, settings, output)


@app.command()
def backtest(
    file: File,
    config: Config,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for results.")],
    model: ModelDir = None,
    queries: Annotated[Path | None, typer.Option(help="Answer just these: entity, origin, variable, time.")] = None,
    frozen: Annotated[bool, typer.Option("--frozen", help="Turn off all learning.")] = False,
) -> None:
    """Replay a file through the engine in time order."""
    settings = Settings.load(config)
    from offbeat import commands

    commands.backtest(file, settings.without_learning() if frozen else settings, model, queries, output)


models = typer.Typer(help="List and choose the service's model versions.", no_args_is_help=True)
app.add_typer(models, name="models")


@models.command("list")
def list_models(config: Config) -> None:
    """Show the versions kept, their scores and the latest decisions."""
    _models(config, None)


@models.command()
def pin(
    config: Config, version: Annotated[str | None, typer.Argument(help="Default: the one serving.")] = None
) -> None:
    """Serve one version, and stop training, until `unpin`."""
    _models(config, "pin", version)


@models.command()
def unpin(config: Config) -> None:
    """Let training and promotion go on."""
    _models(config, "unpin")


@models.command()
def rollback(config: Config) -> None:
    """Go back to the version that served before this one."""
    _models(config, "rollback")


def _models(config: Path, command: Literal["pin", "unpin", "rollback"] | None, version: str | None = None) -> None:
    settings = Settings.load(config)
    from offbeat import commands

    commands.models(settings, command, version)


def _limit_threads() -> None:
    """Before the libraries load. Micro-batches are too small to share out, and idle pools spin on others' cores."""
    for pool in (
        "POLARS_MAX_THREADS",
        "OMP_NUM_THREADS",
        "OPENBLAS_NUM_THREADS",
        "MKL_NUM_THREADS",
        "NUMBA_NUM_THREADS",
    ):
        os.environ.setdefault(pool, "1")


def main() -> None:
    os.umask(0o077)  # models, forecasts and state describe people
    start_logging()
    try:
        app()
    except Exception as error:
        # Looked up, not imported: if a package is not loaded, the error is not its own.
        foreign = (("offbeat_connectors.readings", "ConnectorError"), ("offbeat_models.contract", "ModelError"))
        expected = [getattr(sys.modules[module], name) for module, name in foreign if module in sys.modules]
        foreseen = isinstance(error, (UsageError, StateError, *expected))
        sys.exit(f"offbeat: {error}" if foreseen else without_text(error))
