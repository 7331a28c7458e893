"""Restricting the calling process for good: Landlock for files, seccomp for the network and the rest."""

import ctypes
import errno
import os
import socket
import struct
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

# Landlock has no libc wrapper. These numbers are the same on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 1 << 1, 1 << 2, 1 << 3
_REMOVE_DIR, _REMOVE_FILE, _MAKE_DIR, _MAKE_FILE = 1 << 4, 1 << 5, 1 << 7, 1 << 8
_REFER, _TRUNCATE = 1 << 13, 1 << 14
_READ = _EXECUTE | _READ_FILE | _READ_DIR
# No links or pipes: the parent reads this folder afterwards and must not be led elsewhere.
_WRITE = _WRITE_FILE | _REMOVE_DIR | _REMOVE_FILE | _MAKE_DIR | _MAKE_FILE | _REFER | _TRUNCATE
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_SCOPE_SOCKETS_AND_SIGNALS = 0b11
_FIRST_ABI_WITH_TRUNCATE, _FIRST_ABI_WITH_SCOPES = 3, 6

_PR_GET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 21, 38
_CAPABILITY_VERSION_3, _CAP_DAC_OVERRIDE = 0x20080522, 1 << 1

_DENIED_CALLS = (
    # The network. io_uring can open sockets without calling socket().
    "socket connect bind io_uring_setup "
    # Leaving the process group, through which the whole tree is ended.
    "setsid setpgid unshare setns "
    # Changes to files that Landlock does not cover.
    "chmod fchmod fchmodat chown fchown lchown fchownat utime utimes futimesat utimensat "
    "setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr "
    # Other processes' memory, and the kernel's store of secrets.
    "ptrace process_vm_readv process_vm_writev keyctl add_key request_key shmget shmat"
)
_DENIED_NUMBERS = (452, 463, 466)  # fchmodat2, setxattrat, removexattrat: newer than many a libseccomp
_OPENAT2 = 437


def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _checked(result: int, action: str) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{action} failed: {os.strerror(ctypes.get_errno())}")
    return result


def _landlock_abi() -> int:
    if sys.platform != "linux":
        return 0
    return max(0, int(_libc().syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1)))


def _seccomp_library() -> Any:
    if sys.platform != "linux" or _libc().prctl(_PR_GET_SECCOMP, 0, 0, 0, 0) < 0:
        return None
    try:
        import pyseccomp
    except (ImportError, OSError, RuntimeError):
        return None
    return pyseccomp


def missing_protections() -> list[str]:
    """What this system cannot enforce, each with its remedy. Empty when children are fully confined."""
    missing = []
    if not _landlock_abi():
        missing.append("files are not protected (needs Linux 5.13 or newer with Landlock enabled)")
    if _seccomp_library() is None:
        missing.append("the network is not blocked (needs Linux with the libseccomp2 package)")
    return missing


def confine(readable: Iterable[Path], writable: Iterable[Path]) -> None:
    """Apply every protection that the system has. Call it before any thread starts."""
    if sys.platform != "linux":
        return
    abi, seccomp = _landlock_abi(), _seccomp_library()
    _checked(_libc().prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "prctl")
    _drop_capabilities()
    if abi:
        _restrict_files(abi, readable, writable)
    if seccomp is not None:
        _restrict_calls(seccomp, abi)


def _drop_capabilities() -> None:
    # Root in a container often reads a volume that another user owns. Landlock still bounds what it sees.
    kept = _CAP_DAC_OVERRIDE if os.geteuid() == 0 else 0
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0))
    if _libc().capset(header, struct.pack("6I", kept, kept, 0, 0, 0, 0)) < 0:
        _checked(_libc().capset(header, bytes(24)), "capset")


def _restrict_files(abi: int, readable: Iterable[Path], writable: Iterable[Path]) -> None:
    libc = _libc()
    handled = (1 << {1: 13, 2: 14}.get(abi, 15)) - 1
    scopes = _SCOPE_SOCKETS_AND_SIGNALS if abi >= _FIRST_ABI_WITH_SCOPES else 0
    attributes = struct.pack("3Q", handled, 0, scopes)
    ruleset = _checked(libc.syscall(_CREATE_RULESET, attributes, ctypes.c_size_t(len(attributes)), 0), "Landlock")
    for paths, rights in ((readable, _READ), (writable, _READ | _WRITE)):
        for path in paths:
            try:
                handle = os.open(path, os.O_PATH)
            except OSError:
                continue
            allowed = rights & handled & (-1 if path.is_dir() else _FILE_RIGHTS)
            _checked(libc.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, handle), 0), f"allowing {path}")
            os.close(handle)
    _checked(libc.syscall(_RESTRICT_SELF, ruleset, 0), "Landlock")
    os.close(ruleset)


def _restrict_calls(seccomp: Any, abi: int) -> None:
    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    refuse = seccomp.ERRNO(errno.EPERM)
    for call in (*_DENIED_CALLS.split(), *_DENIED_NUMBERS):
        rules.add_rule(refuse, call)
    # asyncio needs a connected pair; a datagram pair could be aimed at any socket on the machine.
    for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):
        rules.add_rule(refuse, "socketpair", seccomp.Arg(1, seccomp.MASKED_EQ, 0xF, kind))
    rules.add_rule(refuse, "prlimit64", seccomp.Arg(0, seccomp.NE, 0))
    if abi < _FIRST_ABI_WITH_TRUNCATE:
        _refuse_truncation(seccomp, rules)
    if abi < _FIRST_ABI_WITH_SCOPES:
        for call in ("kill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo"):
            rules.add_rule(refuse, call, seccomp.Arg(0, seccomp.NE, os.getpid()))
        for call in ("tkill", "pidfd_send_signal"):
            rules.add_rule(refuse, call)
    rules.load()


def _refuse_truncation(seccomp: Any, rules: Any) -> None:
    """An old Landlock checks only the access that an open asks for, and O_TRUNC empties a file without write access.

    `creat` asks to write, and `ftruncate` needs a file that was opened so. Landlock checks both.
    """
    refuse = seccomp.ERRNO(errno.EPERM)
    for call in ("truncate", "truncate64", "open_by_handle_at"):
        rules.add_rule(refuse, call)
    for call, flags_position in (("open", 1), ("openat", 2)):
        for access in (os.O_RDONLY, os.O_ACCMODE):  # On Linux, the second asks for neither reading nor writing.
            flags = seccomp.Arg(flags_position, seccomp.MASKED_EQ, os.O_TRUNC | os.O_ACCMODE, os.O_TRUNC | access)
            rules.add_rule(refuse, call, flags)
    # Its flags lie in memory, where seccomp cannot see them. Callers then fall back to openat.
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), _OPENAT2)
