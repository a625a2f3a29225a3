"""The process that `reading` starts to read a share of a large project's files."""

import gc

from crux_local.project.index.reading import read_for_parent_process

if __name__ == "__main__":
    # Syntax trees are many small objects, which the collector would otherwise walk again and again.
    gc.set_threshold(50_000, 20, 20)
    read_for_parent_process()
