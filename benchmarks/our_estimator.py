"""A contender: a `run.py` that trains with the TensorFlow estimator, made to take turns.

python our_estimator.py STEPS run.py ARGS
"""

import sys
from typing import Any

from processes import Turns

from modelzoo.compat import run_script
from modelzoo.estimator import CerebrasEstimator
from modelzoo.estimator.framework import v1


class Pace(v1.train.SessionRunHook):
    def __init__(self, steps: int) -> None:
        self.turns = Turns(steps)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self.turns.step()


if __name__ == "__main__":
    steps, script, *arguments = sys.argv[1:]
    train = CerebrasEstimator.train

    def paced_train(estimator: CerebrasEstimator, input_fn: Any, **options: Any) -> CerebrasEstimator:
        return train(estimator, input_fn, hooks=[Pace(int(steps))], **options)

    CerebrasEstimator.train = paced_train  # type: ignore[method-assign, assignment]
    run_script(script, arguments)
