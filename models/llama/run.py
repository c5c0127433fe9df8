"""Train, evaluate or compile the model in this folder. See --help."""

from modelzoo.common.run_utils import ModelFolder

FOLDER = ModelFolder(__file__)

if __name__ == "__main__":
    FOLDER.run()
