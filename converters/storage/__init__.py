"""Read and write files on local disks, in object stores and on the Hugging Face Hub."""

from unshard.arch import UnshardError

try:
    import fcntl  # noqa: F401
except ImportError:
    raise UnshardError(
        "unshard does not run on Windows, which lacks the file locks and ranged reads that it "
        "needs. Run it on Linux, or in WSL."
    ) from None
