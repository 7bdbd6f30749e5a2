"""Upload and download a checkpoint's copy at an fsspec URL."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from unshard.arch import UnshardError
from unshard.converters.group import Group, shared_out
from unshard.converters.storage.inputs import inside
from unshard.converters.storage.paths import (
    Location,
    absolute,
    files_under,
    forget,
    place,
    real,
    text_of,
)
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.writers.new_files import copy_file
from unshard.converters.writers.publish.destination import STAGE
from unshard.converters.writers.publish.publishing import recover, staged
from unshard.tools.manager import manifest as manifests
from unshard.tools.manager.draft import CheckpointFolder, Draft
from unshard.tools.manager.manifest import MANIFEST, MARKER, Manifest

_FILES_AT_ONCE = 4


class Remote:
    """The URL that holds a checkpoint's second copy."""

    def __init__(self, url: Location) -> None:
        self.url = text_of(url)
        self._root = absolute(place(url))
        self._destination = CheckpointFolder(path=self._root)

    def is_at(self, local: StoragePath) -> bool:
        """Return whether the URL leads back to the local folder, and so is no second copy."""
        return real(local) == real(self._root)

    def manifest(self) -> Manifest | None:
        """Return the manifest that is at the URL now, if any."""
        forget(self._root)
        path = self._root / MANIFEST
        # The manifest is empty while an upload replaces the checkpoint.
        return manifests.read(self._root) if path.exists() and path.stat().st_size else None

    def holds(self, manifest: Manifest) -> bool:
        """Return whether the URL holds a whole copy of this very save."""
        return self.manifest() == manifest and manifest.files.items() <= self._sizes().items()

    def upload(self, folder: StoragePath, manifest: Manifest, group: Group) -> None:
        """Copy a local checkpoint to the URL, the manifest last. All ranks share the work."""
        doing = f"{folder} is saved, but its upload to {self.url} failed"
        with ExitStack() as stack:
            stage = None
            with group.sync_errors_slow(), _explained(doing):
                if group.rank == 0:
                    stage = stack.enter_context(
                        staged(self._destination, 0, [MARKER, *manifest.files])
                    )
                    manifest.require_role(self.manifest(), self.url)
                    copy_file(folder / MARKER, stage.folder / MARKER, False)
                    copy_file(folder / MANIFEST, stage.folder / MANIFEST, False)
            to = group.first(stage.folder if stage else folder)
            _copy(group, folder, to, manifest.files, to / MARKER, doing)
            with group.sync_errors_slow(), _explained(doing):
                if stage:
                    stage.commit()
                    stack.close()

    def download(self, draft: Draft, group: Group) -> None:
        """Copy the checkpoint at the URL into the draft, and put the draft in its place."""
        doing = f"{self.url} could not be downloaded"
        manifest, sizes = None, {}
        try:
            with group.sync_errors_slow(), _explained(doing):
                if group.rank == 0:
                    if not self.manifest():
                        recover(self._destination)
                    manifest = self.manifest()
                    sizes = manifest.files if manifest else self._foreign_files(draft.target)
                    draft.open()
            manifest, sizes = group.first((manifest, sizes))
            forget(self._root)
            _copy(group, self._root, draft.folder, sizes, self._root / next(iter(sizes)), doing)
            with group.sync_errors_slow(), _explained(doing):
                if group.rank == 0:
                    if manifest:
                        manifest.require(draft.folder, list(sizes))
                        draft.seal(manifest)
                    else:
                        (draft.folder / MARKER).unlink()
                    draft.finish()
        finally:
            draft.discard()

    def _foreign_files(self, target: StoragePath) -> dict[str, int]:
        """Return the size of each file of a checkpoint that another tool uploaded."""
        sizes = self._sizes()
        if MARKER in sizes:
            raise manifests.unfinished(self.url)
        if not sizes:
            raise UnshardError(f"neither {target} nor {self.url} holds a checkpoint.")
        return sizes

    def _sizes(self) -> dict[str, int]:
        files = {path.relative_to(self._root): path for path in files_under(self._root)}
        return {str(n): path.stat().st_size for n, path in files.items() if n.parts[0] != STAGE}


def _copy(
    group: Group,
    source: StoragePath,
    to: StoragePath,
    sizes: Mapping[str, int],
    probe: StoragePath,
    doing: str,
) -> None:
    """Copy the files, shared out among the ranks that can see `probe`.

    Some stores, such as a local disk, are visible to rank 0 alone.
    """
    with group.sync_errors(), _explained(doing):
        able = group.rank == 0 or probe.exists()
    ranks = [rank for rank, sees in enumerate(group.gather(able)) if sees]
    owners = shared_out(list(sizes.values()), len(ranks))
    own = [name for name, owner in zip(sizes, owners) if ranks[owner] == group.rank]

    def copy(name: str) -> None:
        copy_file(inside(source, name), inside(to, name), False)

    with group.sync_errors_slow(), _explained(doing), ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
        list(threads.map(copy, own))


@contextmanager
def _explained(doing: str) -> Iterator[None]:
    """Start the message of any error in the block with `doing`."""
    try:
        yield
    except (UnshardError, OSError) as error:
        raise UnshardError(f"{doing}: {error}") from None
