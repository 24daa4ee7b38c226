"""Files that bypass the page cache. One part of the buffer is filled or emptied while the others are on their way."""

import errno
import io
import mmap
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

ALIGNMENT = 4096
_PARTS = 4


def why_no_direct_io(folder: Path, name: str) -> str | None:
    if not hasattr(os, "O_DIRECT"):
        return "this system has no O_DIRECT"
    trial = folder / name
    try:
        with DirectWriter(trial, DirectBuffer(ALIGNMENT)) as writer:
            writer.write(b"trial")
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
        return "the filesystem refuses O_DIRECT"
    finally:
        trial.unlink(missing_ok=True)
    return None


class DirectBuffer:
    """Page-aligned memory, made once and outside the clock."""

    def __init__(self, size: int) -> None:
        self.part_size = max(size // _PARTS // ALIGNMENT, 1) * ALIGNMENT
        self.parts = [memoryview(mmap.mmap(-1, self.part_size, flags=mmap.MAP_PRIVATE)) for _ in range(_PARTS)]


class DirectWriter(io.RawIOBase):
    """A file for `torch.save`. Closing it makes the contents durable."""

    def __init__(self, path: Path, buffer: DirectBuffer) -> None:
        self._descriptor = -1
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_DIRECT, 0o644)
        self._free = deque(buffer.parts)
        self._in_flight: deque[tuple[Future[None], memoryview]] = deque()
        self._pool = ThreadPoolExecutor(len(buffer.parts))
        self._part, self._filled, self._offset = self._free.popleft(), 0, 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset + self._filled

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        while rest:
            count = min(len(rest), len(self._part) - self._filled)
            self._part[self._filled : self._filled + count] = rest[:count]
            self._filled, rest = self._filled + count, rest[count:]
            if self._filled == len(self._part):
                self._send()
        return size

    def close(self) -> None:
        if not self.closed and self._descriptor >= 0:
            try:
                size = self.tell()
                if self._filled:
                    self._send()
                for write, _ in self._in_flight:
                    write.result()
                # The last block was padded to the alignment.
                os.ftruncate(self._descriptor, size)
                os.fsync(self._descriptor)
            finally:
                self._pool.shutdown()
                os.close(self._descriptor)
                self._descriptor = -1
        super().close()

    def _send(self) -> None:
        padded = self._part[: -(-self._filled // ALIGNMENT) * ALIGNMENT]
        self._in_flight.append((self._pool.submit(self._write_all, padded, self._offset), self._part))
        self._offset, self._filled = self._offset + self._filled, 0
        if not self._free:
            write, part = self._in_flight.popleft()
            write.result()
            self._free.append(part)
        self._part = self._free.popleft()

    def _write_all(self, data: memoryview, offset: int) -> None:
        while data:
            written = os.pwrite(self._descriptor, data, offset)
            data, offset = data[written:], offset + written


class DirectReader(io.RawIOBase):
    """A file for `torch.load`. It reads ahead only as far as the caller has asked."""

    def __init__(self, path: Path, buffer: DirectBuffer) -> None:
        self._descriptor = -1
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        self._size, self._position = os.fstat(self._descriptor).st_size, 0
        self._buffer, self._pool = buffer, ThreadPoolExecutor(len(buffer.parts))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, target: Any) -> int:
        view, start, step = memoryview(target).cast("B"), self._position, self._buffer.part_size
        end = max(start, min(start + len(view), self._size))
        offsets = range(start // ALIGNMENT * ALIGNMENT, end, step)

        def read_lane(lane: int) -> None:
            part = self._buffer.parts[lane]
            for offset in offsets[lane :: len(self._buffer.parts)]:
                first, last = max(offset, start), min(offset + step, end)
                if (
                    os.preadv(self._descriptor, [part[: -(-(last - offset) // ALIGNMENT) * ALIGNMENT]], offset)
                    < last - offset
                ):
                    raise OSError(errno.EIO, "the file is shorter than its size")
                view[first - start : last - start] = part[first - offset : last - offset]

        list(self._pool.map(read_lane, range(min(len(offsets), len(self._buffer.parts)))))
        self._position = end
        return end - start

    def close(self) -> None:
        if self._descriptor >= 0:
            self._pool.shutdown()
            os.close(self._descriptor)
            self._descriptor = -1
        super().close()
