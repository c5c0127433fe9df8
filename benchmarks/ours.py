"""A contender: any `run.py`, through its own entry point, made to take turns.

python ours.py STEPS SLOWDOWN run.py ARGS
"""

import sys
import time
from typing import Any

from processes import Turns

from modelzoo.common.trainer import Callback
from modelzoo.common.trainer.loop import Trainer
from modelzoo.compat import run_script


class Pace(Callback):
    def __init__(self, steps: int, slowdown: float) -> None:
        self.turns, self.slowdown, self.last = Turns(steps), slowdown, time.perf_counter()

    def on_step_end(self, trainer: Trainer, loss: Any) -> None:
        if self.slowdown and trainer.step > 1:
            time.sleep(self.slowdown * (time.perf_counter() - self.last))
        self.turns.step()
        self.last = time.perf_counter()


if __name__ == "__main__":
    steps, slowdown, script, *arguments = sys.argv[1:]
    fit = Trainer.fit

    def paced_fit(trainer: Trainer) -> None:
        trainer.callbacks = [*trainer.callbacks, Pace(int(steps), float(slowdown))]
        fit(trainer)

    Trainer.fit = paced_fit  # type: ignore[method-assign, assignment]
    run_script(script, arguments)
