"""Connections to the server inside WebSockets, which pass proxies, TLS inspection and reverse proxies.

Each ZeroMQ connection has a WebSocket of its own, which carries its bytes as they are. So CURVE still runs from end to
end, and nothing that ends TLS on the way can read or alter them.

    dialler --Unix socket--> Tunnel ==wss://==> Gateway --TCP on the server's machine--> the server's port
"""
