"""An explainer that injects faults on selected rows. Workers import it by name."""

import os
import signal
import time
from pathlib import Path

import sufficit as sf


class FaultyExplainer(sf.Explainer):
    """A row is identified by its first value, and each call is logged in `control_directory`.

    A file there such as `kill 3` injects that fault into the query of row 3.
    """

    def __init__(self, control_directory, n_rows):
        super().__init__(sf.Perceptron([1, -9], -2), domains={0: (0, n_rows), 1: (0, 1)})
        self.control_directory = Path(control_directory)

    def pop_queried_rows(self):
        log = self.control_directory / "log"
        rows = sorted(map(int, log.read_text().split()))
        log.unlink()
        return rows

    def minimum_change(self, x, **options):
        row = int(x[0])
        with (self.control_directory / "log").open("a") as log:
            log.write(f"{row}\n")
        if (once := self.control_directory / f"kill once {row}").exists():
            once.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        if (self.control_directory / f"kill {row}").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        if (self.control_directory / f"interrupt {row}").exists():
            raise KeyboardInterrupt
        if (self.control_directory / f"crash {row}").exists():
            raise RuntimeError("the solver crashed")
        if (self.control_directory / f"wait {row}").exists():
            while len(set((self.control_directory / "log").read_text().split())) < 6:
                time.sleep(0.01)
        if (self.control_directory / f"block {row}").exists():
            (self.control_directory / "blocked").touch()
            time.sleep(60)
        return super().minimum_change(x, **options)
