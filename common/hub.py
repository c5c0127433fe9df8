"""Files from a local folder or a Hugging Face repository, by the same call."""

import json
import re
from pathlib import Path
from typing import Any

from modelzoo.console import log
from modelzoo.errors import InputError

# Short names that the hub redirects, and a mirror may not.
_OWNERS = {
    "gpt2": "openai-community/",
    "bert-": "google-bert/",
    "t5-": "google-t5/",
    "roberta-": "FacebookAI/",
    "xlm-roberta-": "FacebookAI/",
    "distil": "distilbert/",
}
_FILE_ENDINGS = (".mdl", ".json", ".txt", ".safetensors", ".bin", ".pt", ".pth")
_NAME = re.compile(r"(?P<repository>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>\w[\w./-]*))?")
# A repository that has been used before has one of these in the cache.
_FIRST_FILES = ("config.json", "tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json")


class Folder:
    """A local folder, or a repository on the hub, as `name` or `name@revision`, whose files are fetched on demand."""

    def __init__(self, source: str) -> None:
        self.source, self.path = source, Path(source).expanduser()
        self.is_local = self.path.is_dir()
        self._found: dict[str, Path | None] = {}
        self._is_unreachable = False
        if self.is_local:
            return
        name = None if source.endswith(_FILE_ENDINGS) else _NAME.fullmatch(source)
        if name is None or ("/" in source and self.path.parent.is_dir()):
            raise InputError(f"There is no file or folder {self.path.absolute()}. Check the path.")
        self.repository, self.revision = name["repository"], name["revision"]
        if "/" not in self.repository:
            owner = next((owner for start, owner in _OWNERS.items() if source.startswith(start)), "")
            self.repository = owner + self.repository

    def find(self, name: str) -> Path | None:
        """The file, downloaded if need be, or None if the folder or repository has none of that name."""
        if self.is_local:
            return self.path / name if (self.path / name).is_file() else None
        if name not in self._found:
            self._found[name] = self._fetch(name)
        return self._found[name]

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, which is empty if there is no such file."""
        if (path := self.find(name)) is None:
            return {}
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON ({error}). Mend it, or fetch it again.") from error
        if not isinstance(content, dict):
            raise InputError(f"{path} is not a JSON object. Fetch it again.")
        return content

    def lacks(self, what: str) -> InputError:
        """The error for files that should be here."""
        if self.is_local:
            return InputError(f"{self.source} holds no {what}.")
        if self._is_unreachable:
            return InputError(
                f"The Hugging Face hub cannot be reached, and the cached copy of {self.source} has no {what}. "
                "Run the command once with a connection, and without HF_HUB_OFFLINE."
            )
        return InputError(
            f"{self.source} is not a local path, and the Hugging Face hub has no {what} under that name. Check the name."
        )

    def _cached(self, name: str) -> object:
        """A path as text, None if the cache knows nothing, or another value if it knows that there is no such file."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.repository, name, revision=self.revision)

    def _fetch(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download
        from huggingface_hub.utils import logging

        if (cached := self._cached(name)) or self._is_unreachable:
            return Path(cached) if isinstance(cached, str) else None
        logging.set_verbosity_error()
        try:
            return Path(hf_hub_download(self.repository, name, revision=self.revision))
        except Exception as error:  # which classes it raises depends on its version and its HTTP library
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            is_about_repository = isinstance(cause, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
            if status == 404 and not is_about_repository:  # a mirror may not say what it is that it lacks
                return None
            # The cache does not record every file that a repository lacks, so without the hub it stands for the whole.
            is_cached = any(isinstance(self._cached(first), str) for first in _FIRST_FILES)
            if isinstance(error, errors.LocalEntryNotFoundError) and status is None and is_cached:
                if not isinstance(cause, errors.OfflineModeIsEnabled):
                    log.warning("The hub cannot be reached, so only the cached files of %s are used.", self.source)
                self._is_unreachable = True
                return None
            raise InputError(self._refusal(cause or error, status)) from error

    def _refusal(self, error: BaseException, status: int | None) -> str:
        from huggingface_hub import errors

        log_in = "log in with `hf auth login`, or set HF_TOKEN"
        if isinstance(error, errors.GatedRepoError):
            return f"{self.repository} is gated. Accept its terms on its page on the Hugging Face hub, then {log_in}."
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self.repository} has no revision {self.revision}. Name one of its branches, tags or commits."
        start = f"{self.source} is not a local path, and the Hugging Face hub"
        if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403):
            return f"{start} did not give it. Check the name; for a private model, {log_in}."
        if isinstance(error, errors.OfflineModeIsEnabled):
            return f"{start} did not give it: it is not in the cache, and HF_HUB_OFFLINE is set. Unset it, or give a folder."
        return f"{start} did not give it ({type(error).__name__}). Check the name and the connection, or give a folder."
