"""Runs that share a store wait for each other only if they would compute some of the same items."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline_lib.fileio import locked, write_text
from pipeline_lib.store.store import Store
from pipeline_lib.utils.hashing import digest


@contextmanager
def reserved(store: Store, keys: Collection[str], waiting: str) -> Iterator[None]:
    """Reserve these keys for the block, after any run that has some of them. That run may have stored them by then.

    A reservation is a list of keys beside a lock. It counts for as long as that lock is held.
    """
    keys = set(keys)
    lock = store.lock_file(f"items-{digest(sorted(keys))}")
    with locked(lock, waiting):
        own = lock.with_suffix(".keys")
        try:
            while other := _reserve(store, own, keys):
                with locked(other.with_suffix(".lock"), waiting):
                    other.unlink(missing_ok=True)  # A killed run leaves it.
            yield
        finally:
            own.unlink(missing_ok=True)


def _reserve(store: Store, own: Path, keys: set[str]) -> Path | None:
    """Returns a reservation that is in the way, if there is one."""
    with locked(store.lock_file("reservations"), "Another run is reserving its items; waiting for it."):
        for other in sorted(set(own.parent.glob("items-*.keys")) - {own}):
            with suppress(FileNotFoundError):
                if not keys.isdisjoint(other.read_text("ascii", "replace").split()):
                    return other
        write_text(own, "\n".join(keys))
    return None
