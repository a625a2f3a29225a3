"""The Project Index: the servers, prompts and contexts in a project's source, read without running it."""

from crux_local.project.index.indexer import ProjectIndex
from crux_local.project.index.snapshot import IndexedPrompt, IndexedSource, Skipped, Snapshot, Use

__all__ = ["IndexedPrompt", "IndexedSource", "ProjectIndex", "Skipped", "Snapshot", "Use"]
