"""What servers list: definitions, their history and availability, and the diff between them. It does no I/O."""
