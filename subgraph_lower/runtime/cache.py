"""A bounded, private folder of checksummed files, shared by all of one user's processes.

An entry appears by an atomic rename and ends in a checksum of its name and content, so a reader
gets all of it or a miss. Locks only save work: nothing relies on them to be right.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import stat
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

__all__ = [
    "clear",
    "exclusive",
    "folder",
    "key",
    "limit",
    "read",
    "read_text",
    "size",
    "text_file",
    "write",
    "write_text",
]

_DEFAULT_LIMIT_MB = 256
_LOCK_PATIENCE_SECONDS = 300
_ABANDONED_AFTER_SECONDS = 3600
_ENTRY_NAME = re.compile(r"\w[\w.-]*", re.ASCII)  # Locks and drafts start with a dot.

_substitutes: dict[Path, Path] = {}  # A folder that failed -> the temporary one used instead.
_room: dict[tuple[Path, int], int] = {}  # Bytes to write before a folder is measured again.


def key(*parts: str | bytes) -> str:
    """A digest of `parts`, fit to be an entry's name. Add a suffix such as `.py` to it."""
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()[:40]


def folder() -> Path:
    """The folder that holds the entries. It exists, and only this user can enter it."""
    wanted = _configured_folder()
    if wanted not in _substitutes:
        try:
            return _make_private(wanted)
        except OSError as error:
            _substitute(wanted, error)
    return _make_private(_substitutes[wanted])


def limit() -> int:
    """The size in bytes above which the least recently used entries are removed."""
    text = os.environ.get("SUBGRAPH_LOWER_CACHE_MB") or str(_DEFAULT_LIMIT_MB)
    if not re.fullmatch(r"\d+(\.\d+)?", text, re.ASCII):
        raise ValueError(f"SUBGRAPH_LOWER_CACHE_MB must be a number of megabytes, not {text!r}")
    return int(float(text) * 2**20)


def size() -> int:
    """The bytes that the entries take."""
    return sum(status.st_size for path, status in _listing(folder()) if _is_entry(path))


def clear() -> int:
    """Removes every entry and returns how many there were. Loaded libraries keep working."""
    home = folder()
    _remove_abandoned(home)
    entries = [path for path, _ in _listing(home) if _is_entry(path)]
    for path in entries:
        _remove(path)
    return len(entries)


def read(name: str) -> bytes | None:
    """The content stored under `name`, or None if it is absent or damaged."""
    path = folder() / _checked(name)
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            stored = file.read()
    except OSError:
        return None
    content = stored[: -len(_trailer(name, b""))]
    if status.st_uid != os.geteuid() or stored != content + _trailer(name, content):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Marks it as recently used.
    return content


def write(name: str, content: bytes) -> Path:
    """Stores `content` under `name`, replacing what was there, and returns the entry's path."""
    stored = content + _trailer(_checked(name), content)
    try:
        path = _publish(name, stored)
    except OSError as error:
        if not isinstance(error, FileNotFoundError):  # Else the folder was just deleted.
            _substitute(_configured_folder(), error)
        path = _publish(name, stored)
    _keep_within_limit(path, len(stored))
    return path


def read_text(name: str) -> str | None:
    content = read(name)
    return None if content is None else content.decode()


def write_text(name: str, text: str) -> Path:
    return write(name, text.encode())


def text_file(name: str, text: str) -> Path:
    """The path of an entry that holds `text`, written only if needed.

    The checksum is a last line that starts with `#`, so a Python file can be imported from there.
    """
    return folder() / name if read_text(name) == text else write_text(name, text)


@contextlib.contextmanager
def exclusive(name: str) -> Iterator[None]:
    """Waits for other threads and processes that are making the entry `name`.

    The system drops the lock of a process that dies. If the holder hangs, or the file system has
    no locks, the caller goes ahead without one.
    """
    path = folder() / f".lock-{_checked(name)}"
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            cleanup.callback(os.close, descriptor)
            _wait_for_lock(descriptor)
            # Closing is not enough: a child forked meanwhile shares the descriptor.
            cleanup.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            cleanup.callback(_remove, path)
        yield


def _wait_for_lock(descriptor: int) -> None:
    deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _configured_folder() -> Path:
    root = os.environ.get("SUBGRAPH_LOWER_CACHE_DIR") or os.path.join(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "subgraph_lower"
    )
    # The root may hold other files and serve other users, so ours go one level down.
    return Path(os.path.abspath(os.path.expanduser(root)), f"user-{os.geteuid()}")


def _make_private(path: Path) -> Path:
    if not os.path.lexists(path):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode):
        raise NotADirectoryError("it is a link or a file")
    if status.st_uid != os.geteuid():
        raise PermissionError("it belongs to another user")
    if status.st_mode & 0o022:
        raise PermissionError("other users can write to it")
    if status.st_mode & 0o055:
        path.chmod(0o700)
    if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
        raise PermissionError("it cannot be written")
    return path


def _substitute(wanted: Path, error: OSError) -> None:
    if wanted in _substitutes:
        return
    temporary = Path(tempfile.mkdtemp(prefix="subgraph_lower-"))
    if _substitutes.setdefault(wanted, temporary) is not temporary:  # Another thread was first.
        temporary.rmdir()
        return
    atexit.register(_remove_if_owner, temporary, os.getpid())
    warnings.warn(
        f"subgraph_lower cannot use the cache folder {wanted}: {error}. Kernels go to {temporary} "
        "until this process ends. Set SUBGRAPH_LOWER_CACHE_DIR to a folder of your own.",
        RuntimeWarning,
        stacklevel=2,
    )


def _remove_if_owner(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # Forked children inherit exit handlers.
        _remove(path)


def _checked(name: str) -> str:
    if not _ENTRY_NAME.fullmatch(name):
        raise ValueError(f"{name!r} cannot name a cache entry; make a name with cache.key()")
    return name


def _is_entry(path: Path) -> bool:
    return not path.name.startswith(".")


def _trailer(name: str, content: bytes) -> bytes:
    return f"\n# checksum {key(name, content)}\n".encode()


def _publish(name: str, stored: bytes) -> Path:
    home = folder()
    descriptor, draft = tempfile.mkstemp(prefix=".draft-", dir=home)
    try:
        with open(descriptor, "wb") as file:
            file.write(stored)
        os.replace(draft, home / name)
    except BaseException:
        _remove(Path(draft))
        raise
    return home / name


def _keep_within_limit(newest: Path, written: int) -> None:
    home, bound = newest.parent, limit()
    room = _room[home, bound] = _room.get((home, bound), 0) - written
    if room >= 0:
        return
    _remove_abandoned(home)
    entries = [(path, status) for path, status in _listing(home) if _is_entry(path)]
    total = sum(status.st_size for _, status in entries)
    if total > bound:
        for path, status in sorted(entries, key=lambda entry: entry[1].st_mtime_ns):
            if total > bound - bound // 8 and path != newest:
                _remove(path)
                total -= status.st_size
    # Other processes write too, so look again well before the room is used up.
    _room[home, bound] = min(bound - total, bound // 8)


def _remove_abandoned(home: Path) -> None:
    """Removes what killed processes left behind."""
    for path, status in _listing(home):
        if not _is_entry(path) and time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS:
            _remove(path)


def _listing(home: Path) -> list[tuple[Path, os.stat_result]]:
    found = []
    with contextlib.suppress(FileNotFoundError):
        for path in home.iterdir():
            with contextlib.suppress(FileNotFoundError):
                found.append((path, path.lstat()))
    return found


def _remove(path: Path) -> None:
    try:
        path.unlink()
    except OSError:
        shutil.rmtree(path, ignore_errors=True)
