"""Launchers under which a run gets each level, whatever this machine could offer.

As a program, it runs a command with some system calls refused, as a container or an older kernel does.
"""

import ctypes
import os
import struct
import sys

_UNSHARE = {"x86_64": 272, "aarch64": 97}.get(os.uname().machine, 0)
_LANDLOCK = 444
#: By the level's name in the header, what to put before a command.
LEVELS = {
    "sealed": [],
    "landlock": [sys.executable, "-I", "-S", __file__, f"{_UNSHARE}"],
    "guard": [sys.executable, "-I", "-S", __file__, f"{_UNSHARE},{_LANDLOCK}"],
}

if __name__ == "__main__":
    load, jump_if_equal, answer, not_permitted, allow = 0x20, 0x15, 0x06, 0x50001, 0x7FFF0000
    steps = [(load, 0, 0, 0)]
    for call in sys.argv[1].split(","):
        steps += [(jump_if_equal, 0, 1, int(call)), (answer, 0, 0, not_permitted)]
    steps.append((answer, 0, 0, allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc = ctypes.CDLL(None)
    no_new_privileges, set_seccomp = 38, 22
    assert libc.prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert libc.prctl(set_seccomp, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0
    os.execvp(sys.argv[2], sys.argv[2:])
