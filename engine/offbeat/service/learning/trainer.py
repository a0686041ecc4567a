"""Runs training jobs in a separate, low-priority process, so that serving never waits and cannot be brought down."""

import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import numpy as np
import torch

from offbeat.base.logs import without_text
from offbeat.learning import jobs
from offbeat.learning.jobs import Job, Outcome

JOB_SECONDS = 3600
LOWEST_PRIORITY = 19


class Trainer:
    """One process serves job after job, since starting one costs more than a job does."""

    def __init__(self) -> None:
        self._process: BaseProcess | None = None
        self._pipe: Connection
        self._waiter = ThreadPoolExecutor(1, "trainer")

    def submit(self, job: Job) -> Future[Outcome]:
        """Never raises: a crash or a hang comes back as an Outcome with a failure."""
        if self._process is None or not self._process.is_alive():
            # Forking a process that has used torch or Polars can hang it.
            spawn = multiprocessing.get_context("spawn")
            self._pipe, theirs = spawn.Pipe()
            self._process = spawn.Process(target=_serve, args=(theirs,), name="offbeat-trainer", daemon=True)
            _start_deaf_to_hangups(self._process)
            theirs.close()
            if hasattr(os, "setpriority") and self._process.pid:
                os.setpriority(os.PRIO_PROCESS, self._process.pid, LOWEST_PRIORITY)
            if sys.platform == "linux" and self._process.pid:  # there, it can also give way the moment another wakes
                with suppress(OSError):  # some sandboxes refuse
                    os.sched_setscheduler(self._process.pid, os.SCHED_IDLE, os.sched_param(0))
        return self._waiter.submit(_exchange, self._process, self._pipe, job)

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process = None


def _start_deaf_to_hangups(process: BaseProcess) -> None:
    """A SIGHUP for the service may reach its whole group. A child inherits this mask, so it is safe from its start."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _exchange(process: BaseProcess, pipe: Connection, job: Job) -> Outcome:
    try:
        # The replay store goes as it lies: to pickle it would hold the interpreter's lock, and stall forecasts.
        pipe.send(replace(job, log=job.log[:0]))
        pipe.send_bytes(job.log.view(np.uint8).data)
        if pipe.poll(JOB_SECONDS):
            answer: Outcome | str = pipe.recv()
            if isinstance(answer, Outcome):
                return answer
            failure = answer  # after an error on a GPU, every later call in that process would fail too
        else:
            failure = f"the trainer gave no answer in {JOB_SECONDS} seconds"
    except (EOFError, OSError):
        failure = "the trainer's process died"
    process.kill()
    process.join()
    return Outcome(failure=failure)


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the service decides
    torch.set_num_threads(1)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError):
        while True:
            pipe.send(_answer(pipe))


def _answer(pipe: Connection) -> Outcome | str:
    """To the next job. Its readings are let go on return, so an erased entity's do not linger until another comes."""
    job = pipe.recv()
    log = np.frombuffer(bytearray(pipe.recv_bytes()), job.log.dtype)
    try:
        return jobs.run(replace(job, log=log))
    except Exception as error:
        print(without_text(error), file=sys.stderr)
        return f"training raised {type(error).__name__}"


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
