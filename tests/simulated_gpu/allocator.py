"""A model of torch's CUDA caching allocator (CUDACachingAllocator.cpp), to replay a dry run's allocations through.

It tells whether a card runs out through fragmentation, with fixed segments or with expandable ones.
"""

import bisect
from collections import defaultdict

MIB = 2**20
_SMALL = MIB  # Requests up to this size have a pool of their own.


class OutOfMemory(Exception):
    pass


def _round_up(size, multiple):
    return -(-size // multiple) * multiple


class _Gaps:
    """Free address ranges. Those that touch are joined, so segments are given addresses that do not touch."""

    def __init__(self):
        self.by_size = []  # (size, start), sorted
        self.stop_of = {}
        self._start_of = {}

    def add(self, start, stop):
        if start == stop:
            return
        if start in self._start_of:
            start = self.remove(self._start_of[start])[0]
        if stop in self.stop_of:
            stop = self.remove(stop)[1]
        bisect.insort(self.by_size, (stop - start, start))
        self.stop_of[start] = stop
        self._start_of[stop] = start

    def remove(self, start):
        stop = self.stop_of.pop(start)
        del self._start_of[stop]
        del self.by_size[bisect.bisect_left(self.by_size, (stop - start, start))]
        return start, stop

    def best_fit(self, size):
        place = bisect.bisect_left(self.by_size, (size, 0))
        return self.by_size[place][1] if place < len(self.by_size) else None

    def cut_out(self, start, stop):
        """Of whatever lies there. Returns how many bytes that was."""
        taken = 0
        for gap in [each for each, end in self.stop_of.items() if each < stop and end > start]:
            first, last = self.remove(gap)
            self.add(first, max(first, start))
            self.add(min(last, stop), last)
            taken += min(last, stop) - max(first, start)
        return taken


class _FixedPool:
    """Each request that finds no gap gets a new segment. Only a segment that is wholly free can be given back."""

    def __init__(self, is_small):
        self.is_small = is_small
        self.cached = _Gaps()
        self.reserved = 0
        self._segments = {}
        self._next_start = 0

    def grow(self, size, room):
        if self.is_small:
            size = 2 * MIB
        elif size < 10 * MIB:
            size = 20 * MIB
        else:
            size = _round_up(size, 2 * MIB)
        if size > room:
            return False
        self._segments[self._next_start] = self._next_start + size
        self.cached.add(self._next_start, self._next_start + size)
        self._next_start += size + MIB
        self.reserved += size
        return True

    def give_back(self):
        for start, stop in self._segments.items() & self.cached.stop_of.items():
            self.cached.remove(start)
            del self._segments[start]
            self.reserved -= stop - start


class _ExpandablePool:
    """One long range of addresses, in which pages are mapped where they are needed and given back when wholly free."""

    def __init__(self, is_small):
        self.is_small = is_small
        self.cached = _Gaps()
        self.reserved = 0
        self._page = 2 * MIB if is_small else 20 * MIB
        self._unmapped = _Gaps()
        self._unmapped.add(0, 2**20 * self._page)

    def grow(self, size, room):
        unused = _Gaps()
        for start, stop in (*self.cached.stop_of.items(), *self._unmapped.stop_of.items()):
            unused.add(start, stop)
        start = min(start for length, start in unused.by_size if length >= size)
        stop = _round_up(start + size, self._page)
        holes = [(max(first, start), min(last, stop)) for first, last in self._unmapped.stop_of.items()]
        holes = [(first, last) for first, last in holes if first < last]
        if sum(last - first for first, last in holes) > room:
            return False
        for first, last in holes:
            self.reserved += self._unmapped.cut_out(first, last)
            self.cached.add(first, last)
        return True

    def give_back(self):
        for start, stop in list(self.cached.stop_of.items()):
            first, last = _round_up(start, self._page), stop // self._page * self._page
            if first < last:
                self.reserved -= self.cached.cut_out(first, last)
                self._unmapped.add(first, last)


class CachingAllocator:
    def __init__(self, limit_bytes, expandable):
        kind = _ExpandablePool if expandable else _FixedPool
        self._pools = kind(is_small=False), kind(is_small=True)
        self._limit_bytes = limit_bytes
        self._expandable = expandable
        self._live = defaultdict(list)

    def replay(self, trace):
        """Of (name, bytes) and (name, -bytes). Where several blocks have one name, the latest goes first."""
        for name, size in trace:
            if size > 0:
                self._live[name].append(self._allocate(_round_up(size, 512)))
            elif self._live[name]:
                pool, start, stop = self._live[name].pop()
                pool.cached.add(start, stop)

    def replay_in_turn(self, traces, order):
        """A trace that is known to leave all as it now stands is passed over, since it would do so again."""
        idle = set()
        for number in order:
            if number not in idle:
                before = self._layout()
                self.replay(traces[number])
                idle = idle | {number} if self._layout() == before else set()

    def _layout(self):
        live = {name: list(blocks) for name, blocks in self._live.items() if blocks}
        return live, [dict(pool.cached.stop_of) for pool in self._pools]

    def _allocate(self, size):
        pool = self._pools[size <= _SMALL]
        if pool.cached.best_fit(size) is None and not pool.grow(size, self._room):
            for each in self._pools:
                each.give_back()
            if not pool.grow(size, self._room):
                raise OutOfMemory(f"no room for {size / MIB:.0f} MiB")
        start, stop = pool.cached.remove(pool.cached.best_fit(size))
        if pool.is_small or self._expandable or stop - start - size > _SMALL:  # Otherwise the rest goes with it.
            pool.cached.add(start + size, stop)
            stop = start + size
        return pool, start, stop

    @property
    def _room(self):
        return self._limit_bytes - sum(pool.reserved for pool in self._pools)


def in_any_order(sections):
    """Consecutive parts of one trace, with their blocks renamed so that they can be replayed in another order.

    A block that outlives its part, as a swapped block's weights do, is then known by its size alone. One that is never
    released is a cache, which is filled once: it moves to the first part.
    """
    allocated = [{name for name, size in section if size > 0} for section in sections]
    released = [{name for name, size in section if size < 0} for section in sections]
    caches = set().union(*allocated) - set().union(*released)
    renamed = []
    for section, own in zip(sections, map(set.intersection, allocated, released), strict=True):
        renamed.append([(name if name in own else -abs(size), size) for name, size in section if name not in caches])
    renamed[0] += [(name, size) for section in sections for name, size in section if name in caches]
    return renamed
