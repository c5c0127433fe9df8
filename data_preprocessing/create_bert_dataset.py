"""Raw text to shards for BERT: `modelzoo preprocess bert` as a script."""

import sys

from modelzoo.console import command
from modelzoo.data_preprocessing.command import run_task

if __name__ == "__main__":
    with command():
        run_task("bert", sys.argv[1:], "create_bert_dataset.py")
