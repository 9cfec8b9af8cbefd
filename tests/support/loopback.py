"""Running a command where only loopback exists."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

SET_FLAGS, UP = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP


def isolated(command):
    """The command in a network namespace of its own. Skips the test where none is to be had."""
    import pytest  # here, since the namespace's process needs none of it

    if not shutil.which("unshare"):
        pytest.skip("it needs Linux's `unshare` to shut out all but loopback")
    prefix = ["unshare", "-rn", sys.executable, __file__]
    trial = subprocess.run([*prefix, "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"it cannot shut out all but loopback: {trial.stderr.strip()}")
    return [*prefix, *command]


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    os.execvp(sys.argv[1], sys.argv[1:])
