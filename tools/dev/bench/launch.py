"""Run a command and print its time and peak memory: `launch.py LOG OPEN_FILES COMMAND...`.

A child's `ru_maxrss` starts at the size of the process that started it, so the benchmark, which
holds torch and a model's worth of truth, cannot measure its own children. This process is a few
MB, and that is the floor of every figure.
"""

import os
import resource
import sys
import time


def main(log, open_files, *command):
    if int(open_files):
        resource.setrlimit(resource.RLIMIT_NOFILE, (int(open_files), int(open_files)))
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
    redirect = [(os.POSIX_SPAWN_DUP2, output, 1), (os.POSIX_SPAWN_DUP2, output, 2)]
    start = time.perf_counter()
    child = os.posix_spawnp(command[0], command, os.environ, file_actions=redirect)
    _, status, usage = os.wait4(child, 0)
    seconds = time.perf_counter() - start
    print(os.waitstatus_to_exitcode(status), seconds, usage.ru_maxrss * 1024)


if __name__ == "__main__":
    main(*sys.argv[1:])
