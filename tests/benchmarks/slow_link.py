"""A proxy on loopback that makes a site's link slow and long."""

import asyncio
import threading
import time

RATE = 100e6 / 8  # bytes a second, each way
DELAY = 0.05  # seconds, each way


class SlowLink:
    """All its connections share one link. It runs until the process ends."""

    def __init__(self, rate=RATE):
        self._rate, self._free_at, self.carried = rate, [0.0, 0.0], 0
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def forward(self, port, outwards):
        """The address of a new entrance that leads to `port`. `outwards` says whether the site is the one who dials."""

        async def connect(reader, writer):
            try:
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            except OSError:
                writer.close()
            else:
                await asyncio.gather(
                    self._carry(reader, far_writer, outwards), self._carry(far_reader, writer, not outwards)
                )

        server = asyncio.run_coroutine_threadsafe(asyncio.start_server(connect, "127.0.0.1", 0), self._loop).result()
        return f"127.0.0.1:{server.sockets[0].getsockname()[1]}"

    async def _carry(self, reader, writer, way):
        flying = asyncio.Queue()

        async def deliver():
            while (packet := await flying.get())[1]:
                await asyncio.sleep(packet[0] - time.monotonic())
                writer.write(packet[1])
            writer.close()

        delivering = asyncio.create_task(deliver())
        try:
            while data := await reader.read(2**16):
                self.carried += len(data)
                self._free_at[way] = sent = max(self._free_at[way], time.monotonic()) + len(data) / self._rate
                flying.put_nowait((sent + DELAY, data))
                await asyncio.sleep(sent - 0.02 - time.monotonic())  # the link's own buffer holds 20 ms
        except ConnectionError:
            pass
        flying.put_nowait((0, b""))
        await delivering
