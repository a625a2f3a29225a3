"""The Project Index: the servers, prompts and contexts in a project's source, read without running it."""

from crux_local.project.index.indexer import ProjectIndex
from crux_local.project.index.snapshot import IndexedPrompt, IndexedServer, IndexedUse, ProjectSnapshot, SkippedFile

__all__ = ["IndexedPrompt", "IndexedServer", "IndexedUse", "ProjectIndex", "ProjectSnapshot", "SkippedFile"]
