"""The other end of the socket: talking to a server, starting one, and timing it."""
