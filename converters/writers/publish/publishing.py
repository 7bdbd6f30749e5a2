"""Making a folder appear whole or not at all, whatever stops the run."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from unshard.converters.storage.paths import as_url
from unshard.converters.writers.new_files import writing
from unshard.converters.writers.publish.bucket_stage import BucketStage
from unshard.converters.writers.publish.destination import Destination
from unshard.converters.writers.publish.disk_stage import DiskStage
from unshard.converters.writers.publish.stage import Stage


@contextmanager
def staged(destination: Destination, size: int, names: Collection[str] = ()) -> Iterator[Stage]:
    """A stage with room for `size` bytes. `names` announces the large files.

    Nothing of it outlives the block uncommitted, but finished files that are to be resumed.
    """
    with writing(destination.path):
        destination.check_inputs()
        stage = stage_for(destination)
    with stage.locked():
        with writing(destination.path):
            stage.clear(names)
        try:
            with writing(destination.path):
                stage.prepare(size, names)
            yield stage
        finally:
            with writing(destination.path):
                try:
                    stage.clear(names)
                except KeyboardInterrupt:
                    stage.clear(names)
                    raise


def recover(destination: Destination) -> None:
    """Brings back what a run that was killed during its switch had moved out of the way."""
    with writing(destination.path):
        if (stage := stage_for(destination)).was_switching():
            with stage.locked():
                stage.clear()


def stage_for(destination: Destination) -> Stage:
    return BucketStage(destination) if as_url(destination.path) else DiskStage(destination)
