"""`watched.py MILLISECONDS FOLDER ARGS...` runs `unshard ARGS`, and counts its reads in FOLDER.

Each open and read there first waits that long, as on a network file system.
"""

import atexit
import json
import os
import sys
import time


def watch(delay, folder):
    """Returns a list that gains the size of each read."""
    sizes, watched, real_open, real_close = [], set(), os.open, os.close

    def opening(event, args):
        if delay and event == "open" and str(args[0]).startswith(folder):
            time.sleep(delay)

    def open_(path, *args, **keywords):
        fd = real_open(path, *args, **keywords)
        if str(path).startswith(folder):
            watched.add(fd)
        return fd

    def close(fd):
        watched.discard(fd)
        real_close(fd)

    def counted(read):
        def run(fd, *args):
            if fd not in watched:
                return read(fd, *args)
            if delay:
                time.sleep(delay)
            result = read(fd, *args)
            sizes.append(result if isinstance(result, int) else len(result))
            return result

        return run

    sys.addaudithook(opening)
    os.open, os.close = open_, close
    os.read, os.pread, os.preadv = map(counted, (os.read, os.pread, os.preadv))
    return sizes


if __name__ == "__main__":
    sizes = watch(float(sys.argv[1]) / 1000, sys.argv[2])
    atexit.register(lambda: print("\nreads", json.dumps([len(sizes), sum(sizes)])))
    from unshard.tools.cli import main

    sys.exit(main(sys.argv[3:]))
