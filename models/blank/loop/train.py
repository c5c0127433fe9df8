"""A training loop of your own, for the cluster and for here. It uses nothing but torch and cerebras.pytorch.

python -m modelzoo.compat train.py    # here, on the emulator
python train.py                       # on the cluster
"""

import argparse
from pathlib import Path
from typing import Any

import cerebras.pytorch as cstorch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

BATCH_SIZE = 64


def make_loader(points: int, seed: int) -> torch.utils.data.DataLoader[Any]:
    """Asks whether a point lies inside a circle. On a cluster each worker calls this, and takes its share."""
    x = torch.randn(points, 2, generator=torch.Generator().manual_seed(seed))
    labels = (x.norm(dim=1) < 1.2).int()
    if cstorch.distributed.is_streamer():
        share = slice(cstorch.distributed.get_streaming_rank(), None, cstorch.distributed.num_streamers())
        x, labels = x[share], labels[share]
    rows = cstorch.distributed.get_streaming_batch_size(BATCH_SIZE)
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, labels), rows, drop_last=True)


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a small classifier.")
    parser.add_argument("--backend", default="CSX", choices=("CSX", "CPU", "GPU"))
    parser.add_argument("--model_dir", type=Path, default=Path("model_dir"))
    parser.add_argument("--steps", type=int, default=256)
    parser.add_argument("--resume", metavar="CHECKPOINT")
    return parser.parse_args()


def main() -> None:
    args = read_arguments()
    args.model_dir.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(1)
    # Your site's guide says what a job needs, as in cluster_config=cstorch.distributed.ClusterConfig(mount_dirs=[...]).
    backend = cstorch.backend(args.backend, artifact_dir=str(args.model_dir))
    if backend.is_csx:
        cstorch.amp.set_half_dtype("bfloat16")

    with backend.device:
        model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2))
    compiled = cstorch.compile(model, backend)
    optimizer = cstorch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = cstorch.optim.lr_scheduler.CosineDecayLR(optimizer, 0.01, 0.001, total_iters=args.steps)
    accuracy = cstorch.metrics.AccuracyMetric(name="accuracy")

    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    done = 0
    if args.resume:
        saved = cstorch.load(args.resume)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        done = saved["global_step"]

    # On CSX the body of a traced function runs once, so it must not depend on any Python value that changes.
    @cstorch.trace
    def train_step(points: Tensor, labels: Tensor) -> Tensor:
        loss = F.nll_loss(compiled(points).log_softmax(-1), labels.long())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        return loss

    @cstorch.trace
    @torch.no_grad()
    def eval_step(points: Tensor, labels: Tensor) -> None:
        accuracy(labels=labels, predictions=compiled(points).argmax(-1).int())

    # Only a closure may read a tensor.
    @cstorch.step_closure
    def log(loss: Tensor, step: int) -> None:
        if step % 32 == 0:
            print(f"step {step}  loss {loss.item():.4f}")

    @cstorch.checkpoint_closure
    def save(step: int) -> None:
        state = {name: part.state_dict() for name, part in parts.items()}
        cstorch.save(state | {"global_step": step}, str(args.model_dir / f"checkpoint_{step}.mdl"))

    # A checkpoint comes after whole passes over the data, so a resumed run starts the data at the right place.
    model.train()
    loader = cstorch.utils.data.DataLoader(make_loader, 64 * BATCH_SIZE, seed=1)
    executor = cstorch.utils.data.DataExecutor(loader, num_steps=args.steps - done, checkpoint_steps=128)
    for step, (points, labels) in enumerate(executor, done + 1):
        log(train_step(points, labels), step)
        save(step)

    model.eval()
    for points, labels in cstorch.utils.data.DataExecutor(cstorch.utils.data.DataLoader(make_loader, 1024, seed=0)):
        eval_step(points, labels)
    print(f"accuracy {float(accuracy):.3f}")


if __name__ == "__main__":
    main()
