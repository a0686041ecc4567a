"""The command line's grammar. Each command's work is imported late so that help and typos answer at once."""

import asyncio
import logging
import os
import sys
import tomllib
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from offbeat.base.errors import UsageError
from offbeat.base.terminal import console, printable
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
    typer.Argument(help="Readings: .csv, .xlsx, .jsonl, .parquet and others, or a folder of them.", metavar="FILE"),
]
Config = Annotated[Path, typer.Option("--config", "-c", help="The settings file (TOML).")]
Source = Annotated[
    str | None,
    typer.Option(help="Read the file as this source's table says, and not as the input table.", metavar="NAME"),
]
ModelDir = Annotated[Path | None, typer.Option("--model", "-m", help="A folder written by `offbeat train`.")]


class Feed(StrEnum):
    WEATHER = "weather"
    ICU = "icu"


@app.command()
def demo(
    feed: Annotated[Feed, typer.Argument(help="Real weather readings, or a simulated ward.")] = Feed.WEATHER,
    seconds: Annotated[float | None, typer.Option(min=0, help="Stop after playing for this long.")] = None,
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
    entity: Annotated[list[str] | None, typer.Option(help="The column that names the entity. May be repeated.")] = None,
    time: Annotated[list[str] | None, typer.Option(help="The column of times. May be repeated.")] = None,
    epoch: Annotated[
        str | None, typer.Option(help="The unit of times that are numbers: d, h, m, s, ms, us, ns or excel.")
    ] = None,
    variable: Annotated[str | None, typer.Option(help="The column that names each row's variable.")] = None,
    value: Annotated[str | None, typer.Option(help="The column of values, beside --variable.")] = None,
    records: Annotated[str | None, typer.Option(help="The path of an array of readings in each record.")] = None,
    ignore: Annotated[list[str] | None, typer.Option(help="A column to leave out. May be repeated.")] = None,
    others: Annotated[
        list[str] | None, typer.Option("--set", help="Any other key of the input table.", metavar="KEY=VALUE")
    ] = None,
    preset: Annotated[Feed | None, typer.Option(help="Use this preset's names, units and ranges.")] = None,
    source: Annotated[
        str | None, typer.Option(help="Print only a table for this source, to add to other settings.", metavar="NAME")
    ] = None,
) -> None:
    """Print settings inferred from a sample of readings, or stop and say what it needs to know."""
    from offbeat.cli.onboarding.proposal import propose

    given = {"timezone": timezone, "time_format": time_format, "decimal": decimal, "encoding": encoding}
    given |= {"epoch": epoch, "variable": variable, "value": value, "records": records}
    keys = given | {"entity": entity, "time": time, "ignore": ignore} | dict(map(_key_and_value, others or ()))
    stated = {key: setting for key, setting in keys.items() if setting is not None}
    text, doubts = propose(file, stated, preset and preset.value, source)
    sys.stdout.buffer.write(text.encode())
    for doubt in doubts:
        console.print(printable(doubt, 1000))


def _key_and_value(text: str) -> tuple[str, Any]:
    """A value that is not TOML is text, so that it needs no second pair of quotes in a shell."""
    key, _, value = text.partition("=")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value


@app.command()
def check(
    config: Config,
    file: Annotated[Path | None, typer.Argument(help="Default: the live sources.", metavar="[FILE]")] = None,
    seconds: Annotated[float, typer.Option(min=0.1, help="How long to listen to MQTT.")] = 10,
    source: Source = None,
) -> None:
    """Show what would be understood and rejected in a sample of the input. Commits nothing."""
    if source and not file:
        raise UsageError("--source says how to read a file; give one, or leave it out to check every live source")
    settings = Settings.load(config).reading(source)
    from offbeat.cli.onboarding.check import check

    if not asyncio.run(check(settings, file, seconds)):
        raise UsageError("no reading was understood")


@app.command()
def run(config: Config, model: ModelDir = None) -> None:
    """Serve forecasts, with Kafka or with a journal of its own."""
    _limit_threads()
    settings = Settings.load(config)
    logging.getLogger("offbeat").setLevel(settings.log_level.upper())
    from offbeat.cli.run import run

    run(config, settings, model)


@app.command()
def publish(
    file: File,
    config: Config,
    speed: Annotated[float | None, typer.Option(help="Times real time. Default: as fast as possible.")] = None,
    source: Source = None,
) -> None:
    """Send a file of readings to the input topic, in time order."""
    if speed is not None and not speed > 0:
        raise UsageError("--speed must be above 0; leave it out to send as fast as possible")
    settings = Settings.load(config)
    from offbeat.cli.publish import publish

    publish(file, settings.reading(source), speed)


@app.command()
def train(
    file: File,
    config: Config,
    output: Annotated[Path, typer.Option("--output", "-o", help="The model's folder.")],
    source: Source = None,
) -> None:
    """Fit a model to a file of readings."""
    settings = Settings.load(config)
    from offbeat.cli.train import train

    train(file, settings.reading(source), output)


@app.command()
def backtest(
    file: File,
    config: Config,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for results.")],
    model: ModelDir = None,
    queries: Annotated[Path | None, typer.Option(help="Answer just these: entity, origin, variable, time.")] = None,
    frozen: Annotated[bool, typer.Option("--frozen", help="Turn off all learning.")] = False,
    train_until: Annotated[
        str | None, typer.Option(help="Train on the readings before this time, and replay the rest.", metavar="TIME")
    ] = None,
    source: Source = None,
) -> None:
    """Run a file through the engine in time order, and score its forecasts."""
    if model and train_until is not None:
        raise UsageError("give either --model or --train-until")
    settings = Settings.load(config).reading(source)
    from offbeat.cli.backtest import backtest

    backtest(file, settings.without_learning() if frozen else settings, model, queries, output, train_until)


@app.command()
def compare(
    folders: Annotated[list[Path], typer.Argument(help="Written by `offbeat backtest`.", metavar="DIR DIR...")],
) -> None:
    """Set backtests side by side on the same forecasts, and say whether they differ by more than noise."""
    from offbeat.cli.compare import compare

    compare(folders)


class Exported(StrEnum):
    FORECASTS = "forecasts"
    ALERTS = "alerts"
    DEAD_LETTERS = "dead-letters"
    FEATURES = "features"


@app.command()
def export(
    what: Exported,
    config: Config,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .csv, .jsonl or .parquet file.")],
    entity: Annotated[str | None, typer.Option(help="Only this one's.")] = None,
    since: Annotated[str | None, typer.Option("--from", help="Published at or after this time.")] = None,
    until: Annotated[str | None, typer.Option("--to", help="Published at or before this time.")] = None,
    by_origin: Annotated[
        bool, typer.Option("--by-origin", help="Take those times as forecasts' origins, or as alerts' starts.")
    ] = False,
    fhir: Annotated[bool, typer.Option("--fhir", help="Write forecasts as FHIR bundles, one to a line.")] = False,
) -> None:
    """Write what was published, or the present window features, to a file."""
    settings = Settings.load(config)
    from offbeat.cli.export import export

    asyncio.run(export(what.value, settings, output, entity, (since, until), by_origin=by_origin, fhir=fhir))


@app.command()
def erase(
    entity: str,
    config: Config,
    wait: Annotated[float, typer.Option(min=1, help="Seconds to wait for the receipt.")] = 120,
) -> None:
    """Remove an entity from every store of Offbeat's, and say what is out of its reach."""
    _limit_threads()
    settings = Settings.load(config)
    from offbeat.cli.erase import erase

    erase(entity, settings, wait)


alerts = typer.Typer(help="List the open alerts, and acknowledge or silence one.")
app.add_typer(alerts, name="alerts")
AlertsConfig = Annotated[Path | None, typer.Option("--config", "-c", help="The settings file (TOML). Required.")]


@alerts.callback(invoke_without_command=True)
def any_alerts_command(context: typer.Context, config: AlertsConfig = None) -> None:
    context.obj = config  # it may come before the command's name or after it
    if context.invoked_subcommand is None:
        list_alerts(context)


@alerts.command("list")
def list_alerts(context: typer.Context, config: AlertsConfig = None) -> None:
    """Show the open alerts, the most severe first. This is the default."""
    settings = _alerts_settings(config or context.obj)
    from offbeat.cli.alerts import show

    asyncio.run(show(settings))


@alerts.command()
def acknowledge(
    context: typer.Context,
    alert: Annotated[str, typer.Argument(help="As the list gives it.", metavar="ID")],
    by: Annotated[str, typer.Option(help="Who has seen it.", metavar="NAME")],
    silence: Annotated[
        str | None, typer.Option("--for", help='Silence it for a time, such as "30m". At most 24h.', metavar="DURATION")
    ] = None,
    config: AlertsConfig = None,
    wait: Annotated[float, typer.Option(min=1, help="Seconds to wait for a worker to confirm it.")] = 30,
) -> None:
    """Stop an alert's reminders, or silence it for a time. Something worse is still announced."""
    settings = _alerts_settings(config or context.obj)
    from offbeat.cli.alerts import acknowledge

    asyncio.run(acknowledge(settings, alert, by, silence, wait))


def _alerts_settings(config: Path | None) -> Settings:
    if config is None:
        raise UsageError("give the settings file, with --config")
    return Settings.load(config)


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
    from offbeat.cli.models import choose, show

    asyncio.run(choose(settings, command, version) if command else show(settings))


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
