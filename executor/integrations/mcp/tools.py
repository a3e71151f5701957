"""The MCP tools. Each is a model of its arguments, whose docstring the caller's model reads."""

import base64
import mimetypes
from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal
from urllib.parse import quote

from mcp import types
from pydantic import BaseModel, ConfigDict, Field

from executor.client import AsyncCodeTool, AsyncSession, BadRequestError
from executor.client.files import saving
from executor.client.tool_text import CODE_DESCRIPTION

# What one reply may carry of images or of a file. It all lands in a model's context.
MAX_REPLY_BYTES = 4 << 20
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")  # What models can see.
_IN_SANDBOX = "Relative to the sandbox's working directory."

Content = list[types.ContentBlock]


@dataclass(frozen=True, kw_only=True)
class Options:
    text_only: bool = False
    """Send no images or attachments, for clients that fail on them."""
    folder: Path | None = None
    """The one local folder that files may be copied from and to."""


class Call(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: ClassVar[str]

    @abstractmethod
    async def answer(self, tool: AsyncCodeTool, options: Options) -> Content: ...


class RunCode(Call):
    name = "run_code"
    code: str = Field(description=CODE_DESCRIPTION)

    async def answer(self, tool: AsyncCodeTool, options: Options) -> Content:
        reply = await tool.call({"code": self.code})
        content: Content = [text(reply.text)]
        room = MAX_REPLY_BYTES
        for image in reply.result.images if reply.result else ():
            if options.text_only or image.mime_type not in _IMAGE_TYPES or image.size_bytes > room:
                content.append(text(f"[{image.path} is not attached. Save it as a file to keep.]"))
            else:
                room -= image.size_bytes
                content.append(_image(image.content or b"", image.mime_type))
        return content


class UploadFile(Call):
    """Writes a file into the sandbox, replacing any of the same name."""

    name = "upload_file"
    path: str = Field(description=_IN_SANDBOX)
    content: str
    encoding: Literal["text", "base64"] = Field("text", description="How `content` is written.")

    async def answer(self, tool: AsyncCodeTool, options: Options) -> Content:
        try:
            data = self.content.encode()
            if self.encoding == "base64":
                data = base64.b64decode(b"".join(data.split()), validate=True)
        except ValueError as error:
            raise BadRequestError(f"content is not valid {self.encoding}: {error}") from None
        return await _upload(tool, data, self.path)


class DownloadFile(Call):
    """Returns a file of up to 4 MiB from the sandbox: as text, an image, or else in base64."""

    name = "download_file"
    path: str = Field(description=_IN_SANDBOX)

    async def answer(self, tool: AsyncCodeTool, options: Options) -> Content:
        def check(received: int, _total: int | None) -> None:
            if received > MAX_REPLY_BYTES:
                raise BadRequestError(f"{self.path} is over 4 MiB: compress or split it first")

        data = await tool.with_session(lambda session: session.download(self.path, progress=check))
        mime_type = mimetypes.guess_type(self.path)[0] or "application/octet-stream"
        if b"\0" not in data and (decoded := data.decode(errors="ignore")).encode() == data:
            return [text(decoded)]
        if options.text_only:
            return [text(f"[{self.path} is {mime_type}. In base64:]"), text(_base64(data))]
        if mime_type in _IMAGE_TYPES:
            return [_image(data, mime_type)]
        uri = f"sandbox:{quote(self.path)}"
        blob = types.BlobResourceContents(uri=uri, mime_type=mime_type, blob=_base64(data))
        return [types.EmbeddedResource(resource=blob)]


class ImportFile(Call):
    """Copies a file of any size from the user's folder into the sandbox's working directory."""

    name = "import_file"
    path: str = Field(description="Relative to the user's folder.")

    async def answer(self, tool: AsyncCodeTool, options: Options) -> Content:
        assert options.folder
        folder = options.folder.resolve()
        source = (folder / self.path.replace("\0", "")).resolve()
        if not (source.is_relative_to(folder) and source.is_file()):
            names = sorted(path.name for path in folder.iterdir())[:100]
            raise BadRequestError(f"the user's folder has no file {self.path!r}. It holds {names}")
        return await _upload(tool, source, source.relative_to(folder).as_posix())


class ExportFile(Call):
    """Copies a file of any size from the sandbox to the user's folder. It overwrites nothing."""

    name = "export_file"
    path: str = Field(description=_IN_SANDBOX)

    async def answer(self, tool: AsyncCodeTool, options: Options) -> Content:
        async def download(session: AsyncSession) -> Path:
            assert options.folder
            target = saving.place(options.folder, self.path.rpartition("/")[2])
            await session.download(self.path, target)
            return target

        return [text(f"Saved as {await tool.with_session(download)}.")]


def text(content: str) -> types.TextContent:
    return types.TextContent(text=content)


async def _upload(tool: AsyncCodeTool, source: bytes | Path, path: str) -> Content:
    file = await tool.with_session(lambda session: session.upload(source, path))
    return [text(f"Wrote /workspace/{file.path} ({file.size_bytes} bytes).")]


def _image(data: bytes, mime_type: str) -> types.ImageContent:
    return types.ImageContent(data=_base64(data), mime_type=mime_type)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
