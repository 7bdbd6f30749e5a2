"""Make a folder appear whole or not at all, whatever stops the run."""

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
    """Lock the destination, and yield an empty stage with room for `size` bytes.

    Whatever the block does not commit is deleted when it ends. The exception is the finished files
    among `names`, if the destination is to be resumed.

        with staged(Destination(path=out), size) as stage:
            (stage.folder / "config.json").write_text(config)
            stage.commit()
    """
    with writing(destination.path):
        destination.check_inputs()
        stage = stage_for(destination)
    with stage.locked():
        with writing(destination.path):
            stage.clear(names)
        try:
            with writing(destination.path):
                stage.prepare(size)
            yield stage
        finally:
            with writing(destination.path):
                try:
                    stage.clear(names)
                except KeyboardInterrupt:  # An old model may be halfway back in its place.
                    stage.clear(names)
                    raise


def recover(destination: Destination) -> None:
    """Restore the files that a run had moved away when it was killed during its switch."""
    with writing(destination.path):
        if (stage := stage_for(destination)).was_switching():
            with stage.locked():
                stage.clear()


def stage_for(destination: Destination) -> Stage:
    """Return the kind of stage that suits the destination. Nothing is written yet."""
    url = as_url(destination.path)
    return BucketStage(destination, url) if url else DiskStage(destination)
