"""Running a command in a network namespace that has only loopback, where the system allows it."""

import functools
import subprocess

import psutil

_LOOPBACK_UP = ("sh", "-c", 'ip link set lo up && exec "$@"', "sh")


def is_confined() -> bool:
    return [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]


@functools.cache
def prefix() -> tuple[str, ...]:
    """What to put before a command. Empty if this user cannot make a namespace."""
    for flags in "-n", "-rn":  # The second needs no privileges, where user namespaces are on.
        command = ("unshare", flags, *_LOOPBACK_UP)
        try:
            if subprocess.run([*command, "true"], capture_output=True).returncode == 0:
                return command
        except FileNotFoundError:
            break
    return ()
