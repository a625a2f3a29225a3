"""What the author wrote: config files, source code and the lock file. Reading them runs nothing."""
