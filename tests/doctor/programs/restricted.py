"""Runs the rest of its arguments with fewer rights. The first says which.

"unprivileged" lacks the right to mount, "container" lacks namespaces too, and "old kernel" lacks Landlock as well.
"""

import ctypes
import errno
import os
import sys

DROP_CAPABILITY, SYS_ADMIN, ALLOW, FAIL_WITH = 24, 21, 0x7FFF0000, 0x50000
FORBIDDEN = {"unprivileged": [], "container": [b"unshare"], "old kernel": [b"unshare", b"landlock_create_ruleset"]}

ctypes.CDLL(None).prctl(DROP_CAPABILITY, ctypes.c_long(SYS_ADMIN))
if calls := FORBIDDEN[sys.argv[1]]:
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(seccomp.seccomp_init(ALLOW))
    for name in calls:
        assert not seccomp.seccomp_rule_add(
            context, FAIL_WITH | errno.EPERM, seccomp.seccomp_syscall_resolve_name(name), 0
        )
    assert not seccomp.seccomp_load(context)
os.execv(sys.argv[2], sys.argv[2:])
