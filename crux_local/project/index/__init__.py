"""The Project Index: the servers, prompts and contexts in a project's source, read without running it.

`walk` finds the files, and `reading` has `python` and `javascript` turn them into `expressions`, whose values
`evaluator` works out across `imports`. `declarations` makes the entries of a `snapshot` from those, and `indexer`
keeps it up to date.
"""

from crux_local.project.index.indexer import ProjectIndex
from crux_local.project.index.snapshot import IndexedPrompt, IndexedServer, IndexedUse, ProjectSnapshot, SkippedFile

__all__ = ["IndexedPrompt", "IndexedServer", "IndexedUse", "ProjectIndex", "ProjectSnapshot", "SkippedFile"]
