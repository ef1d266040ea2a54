"""A seccomp filter against the two things that namespaces leave within a process's reach.

- The kernel's key rings, which may hold the Kerberos tickets of the daemon's user.
- Kinds of sockets that belong to no network namespace, such as a virtual machine's line to its host. io_uring is
  refused too, since it opens sockets without the call that is filtered.
"""

import errno
import platform
import socket
import struct
from typing import NamedTuple

from ..errors import ConfigError


class _Processor(NamedTuple):
    """Linux's numbers for a processor and its system calls."""

    architecture: int
    socket: int
    refused: tuple[int, ...]
    """add_key, request_key, keyctl and io_uring_setup."""


_PROCESSORS = {
    "x86_64": _Processor(0xC000003E, socket=41, refused=(248, 249, 250, 425)),
    "aarch64": _Processor(0xC00000B7, socket=198, refused=(217, 218, 219, 425)),
}
_OTHER_NUMBERING = 0x40000000  # calls from this number on are those of x32, which has the same ones again

# Instructions of classic BPF, the offsets of what they can load, and a filter's answers.
_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_AT_LEAST = 0x35
_RETURN = 0x06
_CALL = 0
_ARCHITECTURE = 4
_FIRST_ARGUMENT = 16
_ALLOW = 0x7FFF0000
_FAIL = 0x00050000  # with an errno added


def system_call_filter() -> bytes:
    """The program for bubblewrap's `--seccomp`. A refused call fails as on a kernel that lacks it."""
    if (processor := _PROCESSORS.get(platform.machine())) is None:
        raise ConfigError(f"the sandbox runs on {' and '.join(_PROCESSORS)}, not {platform.machine()}. Use `launcher`.")
    no_such_call = _FAIL | errno.ENOSYS
    families = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
    program = [
        _instruction(_LOAD, _ARCHITECTURE),
        _answer_unless_equal(processor.architecture, no_such_call),
        _instruction(_LOAD, _CALL),
        _answer_if(_JUMP_IF_AT_LEAST, _OTHER_NUMBERING, no_such_call),
        *(_answer_if(_JUMP_IF_EQUAL, call, no_such_call) for call in processor.refused),
        _answer_unless_equal(processor.socket, _ALLOW),
        _instruction(_LOAD, _FIRST_ARGUMENT),
        *(_answer_if(_JUMP_IF_EQUAL, family, _ALLOW) for family in families),
        _instruction(_RETURN, _FAIL | errno.EAFNOSUPPORT),
    ]
    return b"".join(program)


def _answer_if(comparison: int, value: int, answer: int) -> bytes:
    return _instruction(comparison, value, skip_if_false=1) + _instruction(_RETURN, answer)


def _answer_unless_equal(value: int, answer: int) -> bytes:
    return _instruction(_JUMP_IF_EQUAL, value, skip_if_true=1) + _instruction(_RETURN, answer)


def _instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)
