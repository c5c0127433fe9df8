"""The half of `vendor_check.py` that runs in the vendor's environment. It imports nothing of modelzoo."""

import json
import sys
from pathlib import Path
from typing import Any

import cerebras.pytorch as cstorch
import torch
import torch.nn.functional as F

TOLERANCE = 1e-5


def has_same_weights(source: str, export: str) -> bool:
    theirs, ours = (cstorch.load(path)["model"] for path in (source, export))
    return sorted(theirs) == sorted(ours) and all(torch.equal(theirs[name], ours[name]) for name in theirs)


def make_scheduler(optimizer: Any, entry: dict[str, Any]) -> Any:
    ((name, arguments),) = entry.items()
    if name == "SequentialLR":
        stages = [make_scheduler(optimizer, stage) for stage in arguments["schedulers"]]
        arguments = {"schedulers": stages, "milestones": [stages[0].total_iters]}
    return getattr(cstorch.optim.lr_scheduler, name)(optimizer, **arguments)


def losses_from(case: dict[str, Any]) -> list[float]:
    """FC-MNIST's next steps, by the vendor's optimizer and scheduler from the exported state."""
    state, (images, labels) = cstorch.load(case["checkpoint"]), torch.load(case["batch"], weights_only=True)
    tensors = [torch.nn.Parameter(torch.empty(tensor.shape).copy_(tensor)) for tensor in state["model"].values()]
    weights, biases = tensors[::2], tensors[1::2]
    ((name, arguments),) = case["init"]["optimizer"].items()
    optimizer = getattr(cstorch.optim, name)([{"params": weights}, {"params": biases}], **{"lr": 0.1} | arguments)
    scheduler = make_scheduler(optimizer, case["init"]["schedulers"][0])
    optimizer.load_state_dict(state["optimizer"])
    scheduler.load_state_dict(state["schedulers"][0])

    losses = []
    for _ in case["losses"]:
        x = images
        for weight, bias in zip(weights[:-1], biases[:-1], strict=True):
            x = F.linear(x, weight, bias).relu()
        loss = F.cross_entropy(F.linear(x, weights[-1], biases[-1]), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    cstorch.backend("CPU")
    cases, passed = json.loads(Path(sys.argv[1]).read_text()), []
    for source, export in cases["pairs"]:
        passed.append(has_same_weights(source, export))
        print(f"{source}: {'the same names and values' if passed[-1] else 'DIFFERS'}")
    for case in cases["runs"]:
        error = max(abs(theirs / ours - 1) for theirs, ours in zip(losses_from(case), case["losses"], strict=True))
        passed.append(error < TOLERANCE)
        print(f"{case['title']}: the losses differ by {error:.1e}")
    sys.exit(not all(passed))
