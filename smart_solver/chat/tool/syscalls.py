"""The system calls that code may make, as a seccomp filter.

None of them starts a process or a thread, or takes memory outside the address space and the disk. So the limits of one
process are the limits of the whole sandbox, with no need for cgroups, and also for root, whom RLIMIT_NPROC exempts.
"""

import ctypes
import errno
import mmap

from smart_solver.errors import InputError

ALLOWED = (
    "read readv pread64 write writev pwrite64 lseek close close_range dup dup2 dup3 fsync fdatasync sendfile",
    "open openat stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat",
    "getcwd chdir fchdir getdents64 mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2",
    "truncate ftruncate chmod fchmodat umask",
    "brk munmap mremap mprotect madvise msync futex",
    "rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall alarm setitimer getitimer tgkill",
    "clock_gettime clock_getres gettimeofday time times nanosleep clock_nanosleep poll ppoll select pselect6",
    "getpid getppid gettid getuid geteuid getgid getegid getrusage getrlimit prlimit64 uname sysinfo getrandom",
    "sched_getaffinity sched_yield execve arch_prctl set_tid_address set_robust_list rseq exit exit_group",
)
"""Any other fails with ENOSYS, so that the C library falls back where it can."""
DESCRIPTOR_COMMANDS = (0, 1, 2, 3, 4, 1030)
"""fcntl's commands that copy a descriptor, or get and set its flags. Others would lock the machine's files."""
ALLOW, FAIL, MASKED_EQUAL = 0x7FFF0000, 0x00050000, 7
"""From seccomp.h."""


class _Condition(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("comparison", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


def write_filter(descriptor: int) -> None:
    """Compiles the filter for this machine's processor, as bubblewrap reads it."""
    try:
        library = ctypes.CDLL("libseccomp.so.2")
    except OSError as error:
        raise InputError("the library libseccomp is missing") from error
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(FAIL | errno.ENOSYS))

    def add(name: str, *conditions: _Condition, action: int = ALLOW) -> None:
        number = library.seccomp_syscall_resolve_name(name.encode())
        if number >= 0:  # Or else this processor has no such call.
            array = (_Condition * len(conditions))(*conditions)
            _check(library.seccomp_rule_add_array(context, action, number, len(conditions), array))

    try:
        for name in " ".join(ALLOWED).split():
            add(name)
        add("ioctl", action=FAIL | errno.ENOTTY)
        for command in DESCRIPTOR_COMMANDS:
            add("fcntl", _Condition(1, MASKED_EQUAL, 0xFFFFFFFF, command))
        # Not both: such memory stays in use, and is no longer counted, when all but one page is unmapped.
        for flag in (mmap.MAP_SHARED, mmap.MAP_ANONYMOUS):
            add("mmap", _Condition(3, MASKED_EQUAL, flag, 0))
        _check(library.seccomp_export_bpf(context, descriptor))
    finally:
        library.seccomp_release(context)


def _check(status: int) -> None:
    if status:
        raise InputError(f"libseccomp failed with error {-status}")
