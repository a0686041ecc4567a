"""A card that torch lists, and cannot use."""

import pytest
import torch

from offbeat_models import ModelError
from offbeat_models.runtime import devices


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    on_cpu = devices._sample_answers(torch.device("cpu"))
    devices.choose_device.cache_clear()
    yield lambda answer: monkeypatch.setattr(
        devices, "_sample_answers", lambda device: answer(on_cpu) if device.type == "cuda" else on_cpu
    )
    devices.choose_device.cache_clear()


def too_old(answers):
    raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nmore lines")


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (too_old, "no kernel image"),
        (lambda answers: answers + 0.01, "differ from the CPU's"),
        (lambda answers: answers * torch.nan, "differ"),
    ],
)
def test_auto_takes_the_cpu_and_cuda_stops_and_both_say_why(card, caplog, answer, cause):
    card(answer)
    assert devices.choose_device("auto").type == "cpu"
    assert cause in caplog.text
    with pytest.raises(ModelError, match=cause):
        devices.choose_device("cuda")


def test_a_card_that_agrees_is_used(card):
    card(lambda answers: answers + 1e-6)
    assert devices.choose_device("auto").type == "cuda"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_torchs_own_refusal_is_caught(card):
    with pytest.raises(ModelError, match="torch cannot use it"):
        devices.choose_device("cuda")
