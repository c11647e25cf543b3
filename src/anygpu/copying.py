"""Copies between arrays on the host. One core moves too little to keep up with the bus."""

import functools
import os
from collections.abc import Iterable
from concurrent import futures

import numpy as np

from anygpu import threads
from anygpu.ir.dtypes import Array

_SMALLEST_SHARE = 1 << 20  # bytes; a smaller one is copied sooner than a thread wakes
SMALLEST_SHARED = 2 * _SMALLEST_SHARE
_PIECE, _MOST_FOR_UPLOADS = 2 << 20, 8  # these wait for pages, and so gain from more threads
_THREADS = min(os.cpu_count() or 1, 3)


@functools.cache
def _helpers(process: int) -> futures.Executor:
    """A forked process has none of its parent's threads."""
    return futures.ThreadPoolExecutor(_THREADS - 1, "anygpu-copy")


def copy_into(target: Array, source: Array) -> None:
    """`target` is contiguous, and has the shape and the type of `source`."""
    count = min(target.nbytes // _SMALLEST_SHARE, _THREADS)
    if count < 2 or not source.flags.c_contiguous:
        target[...] = source
        return
    target, source, share = (
        target.reshape(-1),
        np.asarray(source).reshape(-1),
        -(-target.size // count),
    )
    own, *others = (
        (target[start : start + share], source[start : start + share])
        for start in range(0, target.size, share)
    )
    try:
        copies = [_helpers(os.getpid()).submit(np.copyto, *pair) for pair in others]
    except RuntimeError:  # the interpreter is shutting down, or allows no more threads
        own, copies = (target, source), []
    np.copyto(*own)
    for copy in copies:
        copy.result()


def copy_all(pairs: Iterable[tuple[Array, Array]]) -> None:
    """Each target and its source are bytes, which may have to be read from a mapped file."""
    shares: list[list[tuple[Array, Array]]] = [[]]
    size = 0
    for target, source in pairs:
        for start in range(0, source.size, _PIECE):
            if size >= _PIECE:
                shares.append([])
                size = 0
            piece = source[start : start + _PIECE]
            shares[-1].append((target[start : start + _PIECE], piece))
            size += piece.size

    def copy(share: list[tuple[Array, Array]]) -> None:
        for target, source in share:
            target[...] = source

    with threads.in_parallel(copy, shares[1:], _MOST_FOR_UPLOADS) as copies:
        copy(shares[0])
        list(copies)


def copy_of(source: Array) -> Array:
    if source.nbytes < SMALLEST_SHARED:
        return source.copy()
    copy_into(target := np.empty_like(source), source)
    return target
