"""What everything that listens shares: its sockets, its HTTP/1.1, and the checks of host, origin and token."""
