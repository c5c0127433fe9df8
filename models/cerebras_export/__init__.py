"""Writing an opened model as a job for the Cerebras Model Zoo 2.10: `params.yaml` and a checkpoint."""

import shlex
from pathlib import Path

from modelzoo.common.checkpoints import vendor_file
from modelzoo.common.params import yaml_file
from modelzoo.console import log
from modelzoo.files import write_text
from modelzoo.models.cerebras_export.checkpoint import vendor_checkpoint
from modelzoo.models.cerebras_export.job import job_of
from modelzoo.models.cerebras_export.params import vendor_params
from modelzoo.models.loading import Opened
from modelzoo.models.saving import new_folder


def write_cerebras(opened: Opened, folder: Path, params_file: str | None) -> None:
    """With a `params_file`, the params are not the source's, so its training state does not belong to them."""
    job = job_of(opened, has_own_params=not params_file)
    params = vendor_params(job, params_file)
    checkpoint_name = f"checkpoint_{job.step}.mdl"
    with new_folder(folder) as partial:
        vendor_file.write(partial / checkpoint_name, vendor_checkpoint(job, params))
        write_text(partial / "params.yaml", yaml_file.dump(params))
    if job.remarks:
        log.warning(
            "Not everything goes as it is:%s", "".join(f"\n  - {remark}" for remark in dict.fromkeys(job.remarks))
        )
    place = shlex.quote(folder.name)
    log.info(
        "Copy the folder and the data to the cluster, and check each data_dir. Then add your site's flags to:\n  %s",
        f"cszoo fit {place}/params.yaml --checkpoint_path {place}/{checkpoint_name} --model_dir {place}/model_dir",
    )
