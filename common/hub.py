"""Files from a local folder or a Hugging Face repository, by the same call."""

import re
from pathlib import Path

from modelzoo.errors import InputError

# Short names that the hub redirects, and a mirror may not.
_FULL_NAMES = {"gpt2": "openai-community/", "bert-": "google-bert/", "t5-": "google-t5/", "roberta-": "FacebookAI/"}
_FILE_ENDINGS = (".mdl", ".json", ".txt", ".safetensors", ".bin", ".pt", ".pth")


class Folder:
    """A local folder, or a repository on the hub whose files are downloaded as they are asked for."""

    def __init__(self, source: str) -> None:
        self.source, self.path = source, Path(source).expanduser()
        self.is_local = self.path.is_dir()
        is_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source) and not source.endswith(_FILE_ENDINGS)
        if not self.is_local and (not is_name or ("/" in source and self.path.parent.is_dir())):
            raise InputError(f"There is no file or folder {self.path.absolute()}. Check the path.")
        owner = next((owner for start, owner in _FULL_NAMES.items() if source.startswith(start)), "")
        self.repository = source if "/" in source else owner + source

    def find(self, name: str) -> Path | None:
        """The file, downloaded if need be, or None if the folder or repository has none of that name."""
        if self.is_local:
            return self.path / name if (self.path / name).is_file() else None
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache
        from huggingface_hub.utils import logging

        if cached := try_to_load_from_cache(self.repository, name):
            return Path(cached) if isinstance(cached, str) else None
        logging.set_verbosity_error()
        try:
            return Path(hf_hub_download(self.repository, name))
        except Exception as error:  # which classes it raises depends on its version and its HTTP library
            if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
                return None
            raise InputError(
                f"{self.source} is not a local path, and the Hugging Face hub did not give it "
                f"({type(error).__name__}). Check the name and the connection, or give a folder."
            ) from error
