"""The executor's side of a file that the engine has lent it for one reply. `ReplyFiles` is the engine's side."""

from contextlib import suppress

import numpy as np

from ..tensors.buffers import map_read_only
from ..tensors.layout import Layout, is_float
from ..tensors.packed import Packed, Weights, check_finite, copy_into_layout
from .reply_files import goes_in_file, write_at

_PIECE = 2**21  # bytes that are checked and then written, while they are in the processor's cache
_BUFFER = 2**16  # bytes of small tensors that are written together


class LentFile:
    """A file for one large model of a reply, which then need not pass through the socket.

    Only the reply's first large model may go into it. If the disk cannot take that one, it is streamed, and the engine
    tries the same file for it, which would overwrite any other model there.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._is_free = True
        self._model: Packed | None = None

    def store(self, layout: Layout, arrays: Weights) -> Packed:
        """Make a model of contiguous arrays in its dtypes, by writing them straight into the file.

        So this process needs no memory for it, unless it is small or the disk cannot take it. Raises a TensorError for
        NaN or infinity.
        """
        if self._is_free and goes_in_file(layout.nbytes):
            with suppress(OSError):
                self._write(layout, arrays)
                self._model = Packed(layout, map_read_only(self._descriptor, layout.nbytes), finite=True)
            self._is_free = False
            if self._model is not None:
                return self._model
        return copy_into_layout(layout, arrays)

    def takes(self, model: Packed) -> bool:
        """Whether the model is in the file. A large one is written now, if the file is free and the disk has room."""
        if self._is_free and goes_in_file(model.data.size):
            self._is_free = False
            with suppress(OSError):
                write_at(self._descriptor, model.data, 0)
                self._model = model
        return model is self._model

    def _write(self, layout: Layout, arrays: Weights) -> None:
        with open(self._descriptor, "wb", _BUFFER, closefd=False) as file:
            file.seek(0)
            for name, offset in layout.offsets.items():  # in the order of their bytes
                tensor = layout.by_name[name]
                values = arrays[name].reshape(-1)
                count = _PIECE // values.itemsize
                for start in range(0, values.size, count):
                    piece = values[start : start + count]
                    if is_float(tensor.dtype) and not tensor.non_finite:
                        check_finite(piece, layout, offset + start * values.itemsize)
                    file.write(piece.view(np.uint8).data)
