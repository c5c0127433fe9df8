"""`modelzoo evaluate SOURCE --tasks A,B --model_dir DIR`: EleutherAI's lm-eval on a decoder."""

import json
from argparse import Namespace
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from modelzoo.cli.sources import add_source_arguments, open_with_assets
from modelzoo.common.arguments import Parser, whole_number
from modelzoo.console import log
from modelzoo.errors import InputError, import_extra, nearest
from modelzoo.files import write_json, write_text

EXAMPLE = "example:\n  modelzoo evaluate runs/llama --tasks arc_easy,wikitext --limit 200 --model_dir runs/llama"
LEAST = {"limit": 1, "num_fewshot": 0, "batch_size": 1, "max_length": 2}


def _parser() -> Parser:
    parser = Parser("modelzoo evaluate", description="Score a decoder on lm-eval's tasks.", epilog=EXAMPLE)
    add_source_arguments(parser)
    add = parser.add_argument
    add("--tasks", required=True, metavar="A,B", help="tasks, groups or tags; * is a wildcard")
    add("--include_path", type=Path, metavar="DIR", help="a folder with the YAML files of your own tasks")
    add("--model_dir", type=Path, default=Path("model_dir"), metavar="DIR", help="the scores go to DIR/lm_eval")
    add("--limit", type=whole_number, metavar="N", help="use only the first N examples of each task")
    add("--num_fewshot", type=whole_number, metavar="N", help="examples in each prompt (default: the task's own)")
    add("--batch_size", type=whole_number, default=16, metavar="N", help="the most texts at once (default: 16)")
    add("--max_length", type=whole_number, metavar="L", help="the most tokens in a text (default: the model's context)")
    add("--chat", action="store_true", help="put each prompt in the model's chat template")
    add("--system", metavar="TEXT", help="an instruction before each prompt")
    add("--log_samples", action="store_true", help="also write every prompt and the model's answer")
    add("--confirm_run_unsafe_code", action="store_true", help="allow tasks that run the code which the model writes")
    return parser


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    for flag, least in LEAST.items():
        if (value := getattr(args, flag)) is not None and value < least:
            raise InputError(f"--{flag} must be at least {least}.")
    lm_eval = import_extra("lm_eval", "modelzoo evaluate", "lm-eval")
    from modelzoo.models.lm_eval_backend import Backend

    manager = _task_manager(args)
    tasks = _task_names(manager, args.tasks)
    opened, assets = open_with_assets(args)
    backend = Backend(opened.model, assets, args.source, args.batch_size, args.max_length)
    if args.chat and not backend.has_chat_template:
        raise InputError(f"{args.source} has no chat template, so it was not trained on chats. Leave out --chat.")
    folder = args.model_dir.expanduser() / "lm_eval"
    folder.mkdir(parents=True, exist_ok=True)  # a folder that cannot be made is found before the work, not after

    results = lm_eval.simple_evaluate(
        backend,
        tasks=tasks,
        task_manager=manager,
        limit=args.limit,
        num_fewshot=args.num_fewshot,
        batch_size=args.batch_size,
        apply_chat_template=args.chat,
        system_instruction=args.system,
        log_samples=args.log_samples,
        confirm_run_unsafe_code=args.confirm_run_unsafe_code,
    )
    results["config"] |= {"model": str(opened.weights.path), "max_length": backend.max_length, "chat": args.chat}
    _write(results, folder)


def _task_manager(args: Namespace) -> Any:
    from lm_eval.tasks import TaskManager

    class Explaining(TaskManager):
        """Says what to do about a task that cannot be run."""

        def load(self, task_list: Any) -> Any:
            try:
                loaded = super().load(task_list)
            except OSError as error:
                raise InputError(
                    f"The data of --tasks {args.tasks} cannot be opened: {str(error).rstrip('.')}. lm-eval's own tasks "
                    "download theirs; in a task of yours, a relative path starts at the working directory."
                ) from error
            for name, task in loaded["tasks"].items():
                if getattr(task, "UNSAFE_CODE", False) and not args.confirm_run_unsafe_code:
                    raise InputError(
                        f"{name} runs code that the model writes. To allow it, pass --confirm_run_unsafe_code."
                    )
            return loaded

    own = args.include_path and args.include_path.expanduser()
    if own and not own.is_dir():
        raise InputError(f"--include_path: {own} is not a folder. Name the one that holds the tasks' YAML files.")
    return Explaining(include_path=own)


def _task_names(manager: Any, given: str) -> list[str]:
    names = []
    for pattern in (part.strip() for part in given.split(",")):
        if not (matches := manager.match_tasks([pattern])):
            match = nearest(pattern, manager.all_tasks)
            hint = f"Did you mean '{match}'?" if match else "`lm-eval ls tasks` lists those that come with it."
            raise InputError(f"lm-eval has no task {pattern!r}. {hint} For a task of your own, pass --include_path.")
        names += matches
    return list(dict.fromkeys(names))


def _write(results: dict[str, Any], folder: Path) -> None:
    """Under names with the time in them, so that an evaluation never replaces an earlier one."""
    from lm_eval.utils import handle_non_serializable, make_table

    def as_json(value: Any) -> str:
        return json.dumps(value, default=handle_non_serializable)

    now = datetime.now().strftime("%Y-%m-%dT%H-%M-%S.%f")
    for task, samples in results.pop("samples", {}).items():
        write_text(folder / f"samples_{task}_{now}.jsonl", "".join(as_json(sample) + "\n" for sample in samples))
    path = folder / f"results_{now}.json"
    write_json(path, json.loads(as_json(results)))
    log.info("%s\nWrote %s", make_table(results), path)
