"""Moving bytes: ZeroMQ sockets, reliable streams, peer messages and bulk transfer."""
