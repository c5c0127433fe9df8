"""A verdict for every PyTorch params file in a folder of the Cerebras Model Zoo's, laid out as RELEASE/MODEL/FILE.yaml.

python benchmarks/compile_all.py FOLDER
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from modelzoo.common.run_utils import run
from modelzoo.errors import InputError, RunError
from modelzoo.models.catalog import model_folder


def verdict(path: Path) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            code = model_folder(path.parent.name.replace("bert_", "bert/")).code()
            run(*code, params=path, compile_only=True, mode="train", model_dir=folder, logging="ERROR")
        except InputError as error:
            return "refused", str(error).splitlines()[-1]
        except RunError:
            pass
        report = json.loads(Path(folder, "compile/report.json").read_text())
    if report["ok"]:
        notes = sorted({finding["code"] for finding in report["findings"]} & {"offload", "micro-batch"})
        return "compiles", " ".join([f"{report['estimate']['samples_per_sec']:.3g} samples/s, estimated", *notes])
    return "does not compile", " ".join(one["message"] for one in report["findings"] if one["severity"] == "error")


if __name__ == "__main__":
    root, totals = Path(sys.argv[1]), Counter[str]()
    for path in sorted(root.glob("*/*/*.yaml")):
        if not path.parent.name.endswith("_tf"):
            outcome, detail = verdict(path)
            totals[outcome] += 1
            print(f"{path.relative_to(root)}: {outcome}: {detail}", flush=True)
    print(dict(totals))
