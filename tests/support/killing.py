"""Trains in children that are killed over and over: python killing.py DATA FOLDER SETTINGS_JSON"""

import json
import os
import random
import signal
import sys
import threading
from pathlib import Path

from czsl_train import TrainConfig, train
from czsl_train.run import Run

WRITES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "shutil.rmtree"}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at_write(number):
    """Just before the `number`-th change to the file system."""
    left = [number]

    def hook(event, arguments):
        left[0] -= event in WRITES or (event == "open" and arguments[1] in ("w", "r+"))
        if left[0] <= 0 and event != "os.kill":
            die()

    sys.addaudithook(hook)


def main(data, folder, settings):
    config, chance, stops = TrainConfig().updated(json.loads(settings)), random.Random(0), []
    os.environ["CZSL_CACHE"] = str(folder / "first cache")
    train(data, folder / "unbroken", config)
    os.environ["CZSL_CACHE"], out = str(folder / "second cache"), folder / "runs" / "broken"
    while True:
        is_caching = len(list(folder.glob("second cache/tokens/*/*"))) < len(
            list(folder.glob("first cache/tokens/*/*"))
        )
        writes, seconds = chance.randint(1, 250 if is_caching else 32), chance.uniform(0.1, 3)
        if not (child := os.fork()):
            die_at_write(writes)
            threading.Timer(seconds * (1 + len(stops) / 10), die).start()
            train(data, out, config, resume=True)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status != -signal.SIGKILL:
            print(json.dumps(stops))
            return status
        run = Run.to_resume(out)  # which raises unless it is whole
        stops.append(len(run.record.history) if run else 0)
        if run and not (out / "notes.txt").exists() and not list(out.parent.glob("*/notes.txt")):
            assert stops.count(0) == len(stops) - 1, "the user's file was lost"
            (out / "notes.txt").write_text("mine")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2]), sys.argv[3]))
