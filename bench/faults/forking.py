"""Workers that are forked from a process which has imported Offbeat, since imports are most of a worker's start-up."""

import multiprocessing
import os
import signal
import sys
from dataclasses import replace

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["offbeat.cli", "offbeat.cli.run", "pint", "scipy.spatial"])
SABOTAGE = "CHAOS_SABOTAGE"  # in the environment: recovery then skips what came after the snapshot


class Forked:
    """As much of Popen as a Worker needs."""

    def __init__(self, command, cwd, env, stdout, stderr):
        self._process = _FORKS.Process(target=_work, args=(command[3:], cwd, env, stdout.name))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, seconds=None):
        self._process.join(seconds)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _work(arguments, folder, environment, log):
    from offbeat import cli
    from offbeat.service.snapshots import Snapshots

    os.chdir(folder)
    os.environ.update(environment)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1), os.dup2(output, 2)
    sys.argv, restore = ["offbeat", *arguments], Snapshots.restore

    async def forgetful(*given, **options):
        return replace(restored := await restore(*given, **options), resume_at=restored.end)

    if environment.get(SABOTAGE):
        Snapshots.restore = forgetful
    cli.main()
