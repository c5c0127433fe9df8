"""The Cerebras Model Zoo's `create_hdf5_dataset.py {LMData,Summarization}` and their VSL forms, on our pipeline."""

import argparse
from collections.abc import Sequence

from modelzoo.common.arguments import Parser
from modelzoo.common.params import yaml_file
from modelzoo.common.params.problems import Key, Origin, Problems
from modelzoo.console import command
from modelzoo.data_preprocessing.pipeline import run
from modelzoo.data_preprocessing.vendor_settings import KEYS, read_sections, to_options

TASKS = {"LMData": "lm", "Summarization": "finetune", "LMData_VSL": "lm", "Summarization_VSL": "finetune"}
DEFAULTS = {"output_dir": "./data_dir/", "max_seq_length": 2048, "min_sequence_len": 6, "use_ftfy": True}
_TEXT_ENDINGS = ("_dir", "_file", "_files", "_key", "_token", "_tokenizer")


def main(argv: Sequence[str] | None = None) -> None:
    example = (
        "example:\n  %(prog)s LMData --input_dir texts --huggingface_tokenizer openai-community/gpt2 --use_ftfy False"
    )
    parser = Parser(description=__doc__, epilog=example)
    parser.add_argument("mode", choices=TASKS)
    parser.add_argument("--params", metavar="FILE", help="the same settings as YAML; flags win over it")
    for key in KEYS:
        parser.add_argument(f"--{key}", default=argparse.SUPPRESS, metavar="VALUE")
    flags, problems = vars(parser.parse_args(argv)), Problems()
    mode, path = flags.pop("mode"), flags.pop("params")
    settings = read_sections(path, problems) if path else {}
    for key, text in flags.items():
        settings.pop(key, None)
        value = text if key.endswith(_TEXT_ENDINGS) else yaml_file.parse(text, f"--{key}", problems, numbered=False)
        settings[Key.at(key, Origin(f"--{key}"))] = value
    defaults = DEFAULTS | {"use_vsl": mode.endswith("_VSL")}
    settings |= {key: value for key, value in defaults.items() if key not in settings}
    run(to_options(TASKS[mode], settings, problems))


if __name__ == "__main__":
    with command():
        main()
