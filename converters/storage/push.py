"""Upload a model to the Hugging Face Hub, in one commit."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.converters.storage import hf_files
from unshard.converters.storage.hub import PATIENCE, REPO_ID, hub_library
from unshard.converters.storage.paths import on_disk
from unshard.converters.storage.protocol import StoragePath

_KEPT = "README", "LICENSE", "NOTICE", ".git"
"""Files whose names begin so belong to the repository, and outlast any one model."""
_OTHER_FORMATS = (
    *("*consolidated*.pth", "params.json", "tf_model*", "flax_model*", "pytorch_model*"),
    *("*.gguf", "*.onnx", "*.onnx_data"),
)
"""A model's weights in other formats. Some servers would prefer the old files."""

log = logging.getLogger(__name__)


def check_login(name: str) -> None:
    """Refuse a push to `name` for what is known without asking the Hub: the id, and the login."""
    if not REPO_ID.fullmatch(name):
        raise UnshardError(f"{name!r} is not a Hub id. Give one like my-team/my-model.")
    with hub_library(f"{name} cannot be pushed to") as hub:
        if not hub.get_token():
            raise UnshardError("you are not logged in. Run `hf auth login`, or set HF_TOKEN.")


@dataclass(frozen=True)
class Repository:
    """A repository on the Hub that this user may push a model to.

    Example:
        repository = Repository.claim("my-team/my-model", public=False, overwrite=False)
        url = repository.push(folder, ["config.json", "model.safetensors"])
    """

    name: str
    url: str
    public: bool
    overwrite: bool

    @classmethod
    def claim(cls, name: str, public: bool, overwrite: bool) -> "Repository":
        """Create the repository if it is new, and refuse now what would fail after the conversion.

        Only creating a repository shows whether the user's token may do so.
        """
        with hub_library(f"{name} cannot be pushed to") as hub:
            api = hub.HfApi()
            url = api.create_repo(name, private=not public, exist_ok=True)
            if api.whoami().get("auth", {}).get("accessToken", {}).get("role") == "read":
                raise UnshardError("your token may only read. Log in with one that may write.")
            repository = cls(url.repo_id, str(url), public, overwrite)
            repository._inspect(api)
            return repository

    def push(self, folder: StoragePath, files: Collection[str]) -> str:
        """Replace the repository's model with the files of a local folder, and return its URL.

        One commit adds the new files and deletes the old ones, so an interruption changes nothing.
        """
        failure = f"the model is complete in {folder}, but its upload to {self.name} failed"
        with hub_library(failure) as hub:
            api = hub.HfApi()
            self._inspect(api)
            added = [hub.CommitOperationAdd(name, on_disk(folder / name)) for name in files]
            api.preupload_lfs_files(self.name, added)
            # The upload may have taken hours, and someone may have pushed meanwhile.
            head, old = self._inspect(api)
            deleted = [hub.CommitOperationDelete(name) for name in old if name not in files]
            log.debug("Committing %d files to %s, deleting %d", len(added), self.name, len(deleted))
            api.create_commit(
                self.name,
                [*deleted, *added],
                commit_message="Upload the model with unshard",
                parent_commit=head,
            )
        return self.url

    def _inspect(self, api: Any) -> tuple[str, list[str]]:
        """Return the latest commit and the old model's files, or refuse to push there."""
        info = api.repo_info(self.name, timeout=PATIENCE)
        if not info.private and not self.public:
            raise UnshardError("that repository is public. Name another, or give --public.")
        if info.private and self.public:
            raise UnshardError(
                "that repository is private, and --public does not expose its history. Make it "
                "public on the Hub, or leave out --public."
            )
        names = [file.rfilename for file in info.siblings or ()]
        old = list(filter(_is_of_a_model, names))
        if old and not self.overwrite:
            raise UnshardError(
                f"that repository already holds a model's files ({listing(old, 4)}). Name another, "
                "or replace them with --overwrite."
            )
        return info.sha, old


def _is_of_a_model(name: str) -> bool:
    """Return whether a repository's file goes out of date when its model is replaced."""
    is_part = hf_files.is_model_file(name) or hf_files.matches(name, *_OTHER_FORMATS)
    return is_part and not name.startswith(_KEPT)
