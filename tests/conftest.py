import os
import shutil
import uuid
from pathlib import Path

import pytest
import torch

torch.set_num_threads(1)  # as the service does


@pytest.fixture(scope="session")
def ward_model():
    """A briefly trained KAFNet for the simulated ward, with a 24 h look-back and horizons up to 4 h."""
    from helpers import checked, make_settings
    from offbeat.demo import ward
    from offbeat.history import History
    from offbeat.training import train

    settings = make_settings(training={"max_steps": 150}, model={"device": "cpu"})
    return train(History.of(checked(ward.readings(beds=8, hours=300, seed=1), settings), settings), settings)


@pytest.fixture(scope="session")
def model_dir(ward_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    ward_model.save(folder)
    return folder


def go_without(advice):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(advice)


@pytest.fixture(scope="session")
def java():
    from local_kafka import missing_tools

    if advice := missing_tools():
        go_without(advice)


@pytest.fixture(scope="session")
def program():
    """Finds a program that Debian has under the same name."""
    return lambda name: (
        shutil.which(name) or shutil.which(name, path="/usr/sbin") or go_without(f"{name} is not installed")
    )


@pytest.fixture(scope="module")
def browser(program):
    """While it is open, Playwright has this thread's event loop."""
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=quiet)


@pytest.fixture(scope="session")
def shared_data():
    if "OFFBEAT_DATA" not in os.environ:
        pytest.skip("set OFFBEAT_DATA to the folder of public data")
    folder = Path(os.environ["OFFBEAT_DATA"])
    return folder / "data" if (folder / "data").is_dir() else folder


def close_and_show_logs(deployment):
    """pytest prints them if the test failed."""
    deployment.close()
    for worker in deployment.workers:
        print(f"{worker.folder.name}:\n{worker.log[-3000:]}")


@pytest.fixture
def alone(tmp_path):
    """A deployment with no Kafka."""
    from deployment import Deployment

    yield (deployment := Deployment(None, "offbeat", tmp_path))
    close_and_show_logs(deployment)


@pytest.fixture(scope="session")
def broker(tmp_path_factory, java):
    from local_kafka import LocalKafka

    with LocalKafka(tmp_path_factory.mktemp("kafka")) as kafka:
        yield kafka


@pytest.fixture
def deployment(broker, tmp_path):
    from deployment import Deployment

    deployment = Deployment(broker.bootstrap, f"t{uuid.uuid4().hex[:8]}", tmp_path)
    yield deployment
    close_and_show_logs(deployment)


@pytest.fixture
def mosquitto(tmp_path, program):
    from others import Mosquitto

    (broker := Mosquitto(tmp_path / "mosquitto", program)).start()
    yield broker
    broker.stop()
