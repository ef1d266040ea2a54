"""Moving bytes between machines, from the bottom up:

- sockets.py: ZeroMQ connections, which may lose messages; releases.py is their greeting.
- reliable_stream.py and rpc.py: ordered delivery, and requests with replies, on top of those.
- lanes.py: the routes between two job processes, through the server's relay or direct.
- peers.py: messages between job processes, which wait in mailbox.py. The models in them travel by transfer.py.

An update is sealed on its way out by `Transfers._send`, chunk by chunk, or with its message by `SealedPeers._transmit`
if it is small. Both call `ProcessPair.seal` in trust/sealing.py. Nothing below them sees plain text, unless the
workflow has `private_p2p: false`: its frames can be read, though not forged.
"""
