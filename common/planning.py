"""Answering `modelzoo plan` for a captured training step, from either framework."""

import math
import shlex
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from torch import nn

from modelzoo.common.params.system_file import read_system
from modelzoo.common.plan_request import PlanRequest
from modelzoo.common.sparsity.selection import sparsify
from modelzoo.console import log
from modelzoo.device import Report, publish_report
from modelzoo.device.emulator.compiler import comparison_views, report_text
from modelzoo.device.emulator.compiler.comparison import Choices, Row, compare
from modelzoo.device.emulator.compiler.step_profile import profile_of
from modelzoo.device.emulator.compiler.systems import System
from modelzoo.device.emulator.program import Program
from modelzoo.device.sparsity.transform import Sparsify
from modelzoo.errors import InputError, RunError, count
from modelzoo.files import write_json, write_text


class Subject(NamedTuple):
    """What is planned: a training step, and how its own params would run it."""

    program: Program
    report: Report  # from validating it; it has the target and the length of the job
    system: str  # as the params name it
    other_ends: tuple[str, ...] = ()  # the keys beside max_steps that would stop the run
    model: nn.Module | None = None  # if it is PyTorch's
    sparsity: Sparsify | None = None
    is_own_loop: bool = False  # so that it has no params


def plan(request: PlanRequest, subject: Subject, model_dir: Path) -> None:
    """Print the table, and write `plan.json` and `plan.html`. Raises `RunError` if no row can run."""
    program, report = subject.program, subject.report
    if not report.ok:
        publish_report(report, model_dir)
    profile = profile_of(program, report.target)
    tokens = profile.traits.tokens
    systems = _systems(request, subject)
    samples = _samples(request, report, tokens)
    steps = samples and math.ceil(samples / (report.batch_size * report.length.batches_per_step))
    own_sparsity = _own_sparsity(subject, steps)
    choices = Choices(
        list(systems.values()),
        request.num_csx or [report.target.num_csx],
        request.batch_sizes or [program.batch.size],
        _sparsities(request, subject, own_sparsity, steps),
    )
    rows = compare(profile, report.target, choices, samples, report.length)

    best = next((row for row in rows if row.best), None)
    typed_names = {system.name: typed for typed, system in systems.items()}
    comparison = comparison_views.Comparison(
        title=f"{report.model}: {_amount(samples, tokens)} ({report.target.strategy.replace('_', ' ')}, "
        f"{report.target.mixed_dtype or 'float32'})",
        facts=_facts(subject, choices, samples),
        rows=rows,
        advice=_advice(best, typed_names[best.system], subject, own_sparsity) if best else "",
        report=report.to_dict(),
    )
    model_dir.mkdir(parents=True, exist_ok=True)
    write_json(model_dir / "plan.json", [asdict(row) for row in rows])
    write_text(model_dir / "plan.html", comparison_views.page(comparison))
    # The table is the command's answer, so a params file's `logging` does not hide it.
    print(comparison_views.text(comparison), flush=True)
    log.info("\nWrote %s and %s.", model_dir / "plan.json", model_dir / "plan.html")
    if best is None:
        raise RunError(f"{report.model} fits in none of these ways. The notes under the table say why.")


def _systems(request: PlanRequest, subject: Subject) -> dict[str, System]:
    """By the name or the path that `--system` would take."""
    systems = {name: read_system(name) for name in request.systems} or {subject.system: subject.report.target.system}
    names = [system.name for system in systems.values()]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise InputError(
            f"--system: two of the systems are called {repeated}. Drop one, or give its file another `name`."
        )
    if request.checkpoint_seconds is None:
        return systems
    seconds = request.checkpoint_seconds
    return {name: replace(system, checkpoint_seconds_per_billion=seconds) for name, system in systems.items()}


def _sparsities(
    request: PlanRequest, subject: Subject, own: float, steps: int | None
) -> dict[float, Mapping[str, float]]:
    """Each level, with the pruned share of each weight. The filters are the subject's, or else the default one."""
    model, transform = subject.model, subject.sparsity
    if not request.sparsities:
        return {own: transform.mean_shares(model, steps) if model and transform else {}}
    if not any(request.sparsities):
        return {0.0: {}}
    if model is None:
        raise InputError("--sparsity: only a PyTorch model can be sparse here. Leave the flag out.")
    transform = transform or sparsify(model, max(request.sparsities))
    return {level: transform.shares(model, [level] * len(transform.algorithms)) for level in request.sparsities}


def _own_sparsity(subject: Subject, steps: int | None) -> float:
    """The mean over the masked weights and over the run."""
    if not (subject.model and subject.sparsity):
        return 0.0
    weights, shares = dict(subject.model.named_parameters()), subject.sparsity.mean_shares(subject.model, steps)
    masked = sum(part.size for parts in subject.sparsity.parts.values() for part in parts)
    return round(sum(share * weights[name].numel() for name, share in shares.items()) / masked, 6)


def _samples(request: PlanRequest, report: Report, tokens_per_sample: int | None) -> int | None:
    if request.tokens and not tokens_per_sample:
        raise InputError(
            f"--tokens: {report.model} looks up no row of token ids in an embedding, so its tokens cannot be counted. "
            "Give --samples instead."
        )
    if request.tokens and tokens_per_sample:
        return math.ceil(request.tokens / tokens_per_sample)
    length = report.length
    return request.samples or (length.steps and length.steps * length.batches_per_step * report.batch_size)


def _amount(samples: int | None, tokens_per_sample: int | None) -> str:
    if not samples:
        return "the rate of training"
    if not tokens_per_sample:
        return count(samples, "sample")
    return f"{samples * tokens_per_sample:,} tokens, in {count(samples, 'sample')} of {tokens_per_sample:,}"


def _facts(subject: Subject, choices: Choices, samples: int | None) -> dict[str, str]:
    report, setting = subject.report, subject.program.micro_batch_size
    length = report.length
    facts = {"model": f"{report.parameters:,} parameters"}
    if length.batches_per_step > 1:
        facts["step"] = f"{length.batches_per_step} batches, as grad_accum_steps says"
    if setting != "auto":
        facts["micro-batch"] = (
            f"{setting}, as the params say; with --set train_input.micro_batch_size=auto the plan chooses"
        )
    if samples:
        when = f"every {count(length.checkpoint_steps, 'step')}" if length.checkpoint_steps else "only at the end"
        seconds = " or ".join(dict.fromkeys(f"{one.checkpoint_seconds_per_billion:g}" for one in choices.systems))
        facts["checkpoints"] = f"{when}, at an assumed {seconds} s for each billion parameters (--checkpoint_seconds)"
        facts["hours"] = "estimates of training and checkpoints, without the queue, the compile and evaluation"
    else:
        facts["hours"] = "not known, since the params do not say how long to train; give --tokens or --samples"
    return facts | {"assumed ops": report_text.assumed_ops(report.to_dict())}


def _advice(best: Row, system: str, subject: Subject, own_sparsity: float) -> str:
    """The params that differ from row to row, as flags that work with a file of any dialect."""
    keys = {
        "runconfig.system": system,
        "runconfig.num_csx": best.num_csx,
        "runconfig.max_steps": best.steps,
        "train_input.batch_size": best.batch_size,
        "train_input.micro_batch_size": best.micro_batch_size,
    }
    settings = [f"{key}={value}" for key, value in keys.items() if value is not None]
    settings += [f"runconfig.{key}=null" for key in subject.other_ends if best.steps]
    if best.sparsity != own_sparsity:
        settings.append(f"sparsity.sparsity={best.sparsity}" if best.sparsity else "sparsity=null")
    if subject.is_own_loop:
        flags = f"  batches of {best.batch_size:,} for {count(best.steps or 0, 'step')}, on {system}"
        flags += f"\n  cstorch.distributed.ClusterConfig(num_csx={best.num_csx})"
        flags += f"\n  cstorch.backends.csx.performance.micro_batch_size = {best.micro_batch_size}"
    elif subject.program.is_pytorch:
        flags = " \\\n".join(f"  --set {shlex.quote(setting)}" for setting in settings)
    else:
        steps = f", for {count(best.steps, 'step')}" if best.steps else ""
        flags = f"  batches of {best.batch_size:,} from input_fn{steps}, with CSRunConfig(system_name={system!r})"
        flags += f"\n  {count(best.num_csx, 'system')} on the cluster; an estimator here compiles for one"
    advice = f"The params for the best row, which is the one that ends soonest:\n{flags}"
    if best.batch_size != subject.report.batch_size or best.steps != subject.report.length.steps:
        advice += "\nThe batch or the steps differ from the params', so the learning rate and its schedule may need to change."
    return advice
