"""Memory that is handed out again without a wait."""

import pytest

from anygpu.errors import OutOfMemoryError
from anygpu.runtime.memory.pool import Pool, size_class
from anygpu.runtime.memory.tensor import HostBuffer


@pytest.mark.parametrize("size", [0, 1, 257, 5000, 2**20 + 1, 3 << 30])
def test_a_class_wastes_an_eighth_at_most(size):
    assert size <= size_class(size) <= max(size * 9 // 8, size + 256)


def test_a_buffer_returns_with_its_lease_unless_it_was_disowned():
    pool = Pool(HostBuffer, lambda: None)
    buffer = pool.lease(1000).buffer
    lease = pool.lease(1001)
    assert lease.buffer is buffer and (pool.used, pool.held) == (1024, 1024)
    pool.disown(lease)
    del lease
    other = pool.lease(1000).buffer
    assert other is not buffer and (pool.used, pool.most_used) == (0, 1024)


def test_changing_lengths_end_up_in_the_longests_buffer():
    pool = Pool(HostBuffer, lambda: None)
    for megabytes in (10, 12, 9, 14, 10, 15, 9):
        assert pool.lease(megabytes << 20).buffer.size >= megabytes << 20
    assert (pool.used, pool.held, pool.most_held) == (0, 15 << 20, 15 << 20)


def test_idle_memory_is_given_up_before_a_request_fails():
    waits = []

    def allocate(size):
        if pool.held + size > 4096:
            raise OutOfMemoryError("out of memory")
        return HostBuffer(size)

    pool = Pool(allocate, lambda: waits.append(pool.held))
    pool.lease(2048)
    lease = pool.lease(4096)
    assert waits == [0] and lease.buffer.size == 4096
    with pytest.raises(OutOfMemoryError):
        pool.lease(1)
