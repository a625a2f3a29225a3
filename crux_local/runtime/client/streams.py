"""What the SDK asks of a stream over a pipe, at either end of stdio."""

from typing import Self

from mcp.shared.message import SessionMessage


def as_line(item: SessionMessage) -> bytes:
    return item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n"


class PipeStream:
    async def aclose(self) -> None:
        """Whoever opened the pipe closes it."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
