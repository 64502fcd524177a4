"""Runs a script as two processes on loopback, with a time-out."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from support.messages import FAILED_DIAGNOSIS

TESTS = Path(__file__).parents[1]


def launch(script, folder, *args, ranks=2, timeout=240, **env):
    """Run `script rank folder *args` for each rank, and return what each left in `rank.json`."""
    env = (
        os.environ
        | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        | {"PYTHONPATH": os.pathsep.join(map(str, (TESTS, TESTS.parent, TESTS.parent / "src")))}
        | env
    )
    logs = [folder / f"{rank}.log" for rank in range(ranks)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, TESTS / "distributed" / script, str(rank), folder, *args]
            with log.open("w") as out:
                processes.append(subprocess.Popen(command, env=env, stdout=out, stderr=out))
        for process, log in zip(processes, logs, strict=True):
            assert process.wait(timeout) == 0, log.read_text()[-4000:]
            assert not FAILED_DIAGNOSIS.search(log.read_text()), log.read_text()[-4000:]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


def finish(folder, rank, results):
    """Leave a rank's results for `launch`, and end its process once the other has left its own.

    Gloo's threads need Python's lock, so now and then they hang `destroy_process_group` or abort
    Python's shutdown. Both are left out.
    """
    (folder / f"{rank}.json").write_text(json.dumps(results))
    deadline = time.monotonic() + 30
    while not (folder / f"{1 - rank}.json").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
