"""What no engine could beat: a round's bytes, sealed, through bare sockets; and its checkpoints onto the disk."""

import fcntl
import mmap
import multiprocessing
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

CHUNK, TAG, KEY = 2**20, 16, bytes(32)


def sealed_transfer(size, count):
    """Seconds to seal, send, receive and open `count` models of `size` bytes, between two processes."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sender = multiprocessing.get_context("spawn").Process(target=_send, args=(listener.getsockname(), size, count))
        sender.start()
        with listener.accept()[0] as link:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            cipher, model, sealed = AESGCM(KEY), memoryview(bytearray(b"\1" * size)), memoryview(bytearray(CHUNK + TAG))
            link.recv(1)
            began = time.perf_counter()
            for _ in range(count):
                link.sendall(b".")
                for start in range(0, size, CHUNK):
                    part = model[start : start + CHUNK]
                    link.recv_into(sealed[: len(part) + TAG], 0, socket.MSG_WAITALL)
                    cipher.decrypt_into(start.to_bytes(12), sealed[: len(part) + TAG], None, part)
            seconds = time.perf_counter() - began
        sender.join()
    return seconds


def _send(address, size, count):
    cipher, model, sealed = AESGCM(KEY), memoryview(b"\2" * size), memoryview(bytearray(CHUNK + TAG))
    with socket.create_connection(address) as link:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.sendall(b".")
        for _ in range(count):
            link.recv(1)
            for start in range(0, size, CHUNK):
                part = model[start : start + CHUNK]
                cipher.encrypt_into(start.to_bytes(12), part, None, sealed[: len(part) + TAG])
                link.sendall(sealed[: len(part) + TAG])


def two_checkpoints(size, directory):
    """Seconds to write and sync two files of `size` bytes side by side, past the page cache where that is possible."""
    data = mmap.mmap(-1, size + -size % mmap.PAGESIZE)
    data.write(os.urandom(len(data)))

    def write(name):
        with (directory / name).open("wb", buffering=0) as file:
            with suppress(AttributeError, OSError):
                fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
            assert file.write(data) == len(data)
            os.fsync(file.fileno())

    with ThreadPoolExecutor(2) as pool:
        began = time.perf_counter()
        list(pool.map(write, "ab"))
        seconds = time.perf_counter() - began
    for name in "ab":
        (directory / name).unlink()
    return seconds
