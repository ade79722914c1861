"""The cores and memory that this machine, or its container, makes available."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

# Libraries read these on import. Fits run in parallel, and each is single-threaded.
SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)
_PROC = Path("/proc/self")
# By mount type: the file with the limit, and the key in memory.stat that excludes the reclaimable page cache.
_CGROUP_FILES = {"cgroup2": ("memory.max", "anon"), "cgroup": ("memory.limit_in_bytes", "total_rss")}
_cli_pid: int | None = None


def mark_cli_process() -> None:
    """Record that this process is the `stackrun` command. Call it before any library is imported."""
    global _cli_pid
    os.environ.update(SINGLE_THREAD_ENVIRONMENT)
    _cli_pid = os.getpid()


def disable_forking() -> None:
    """Record that a library has started threads in this process."""
    global _cli_pid
    _cli_pid = None


def can_fork() -> bool:
    """A fork can hang after a library has started threads. Only the CLI process knows that none has."""
    return sys.platform == "linux" and _cli_pid == os.getpid()


def count_usable_cores(n_jobs: int | None) -> int:
    """Interpret `n_jobs` as joblib does, capped at the core count. Inside a joblib worker, None means 1."""
    import joblib

    cores = joblib.cpu_count()  # follows CPU affinity and container quotas
    if n_jobs is None:
        return 1 if joblib.parallel.get_active_backend()[0].nesting_level else cores
    return max(1, cores + 1 + n_jobs) if n_jobs < 0 else min(max(n_jobs, 1), cores)


def get_available_memory() -> int:
    """Return the minimum of the bytes available on the machine, in this process's cgroup and in its ancestors."""
    import psutil

    available = psutil.virtual_memory().available
    for directory, mount_type in _iter_memory_cgroups():
        limit_file, usage_key = _CGROUP_FILES[mount_type]
        with suppress(OSError, ValueError):  # no such file, or "max"
            limit = int((directory / limit_file).read_text())
            usage = dict(line.split() for line in _read_lines(directory / "memory.stat")).get(usage_key)
            available = min(available, limit - int(usage or psutil.Process().memory_info().rss))
    return max(available, 0)


def _iter_memory_cgroups() -> Iterator[tuple[Path, str]]:
    """Yield the directory and the mount type of this process's cgroup and of each ancestor."""
    cgroup_paths = {}
    for _, controllers, path in (line.split(":", 2) for line in _read_lines(_PROC / "cgroup")):
        if not controllers or "memory" in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for fields in map(str.split, _read_lines(_PROC / "mountinfo")):
        root, mount, mount_type, options = fields[3], fields[4], fields[-3], fields[-1]
        if mount_type in cgroup_paths and (mount_type == "cgroup2" or "memory" in options.split(",")):
            # A container sees only the part of the tree below `root`.
            relative = (
                cgroup_paths[mount_type].relative_to(root)
                if cgroup_paths[mount_type].is_relative_to(root)
                else PurePosixPath()
            )
            yield from ((Path(mount, subpath), mount_type) for subpath in (relative, *relative.parents))


def _read_lines(path: Path) -> list[str]:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes()).splitlines()
    return []
