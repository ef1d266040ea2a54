"""The server's one port, which serves both CURVE connections and the relay's PLAIN ones.

A ZeroMQ socket speaks one mechanism on a port, and cannot be handed a connection. So `acceptor` owns the port, and
`passage` passes each connection on to one of two listeners on loopback. `plain_bulk` is the PLAIN one.
"""
