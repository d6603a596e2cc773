"""Conversion of a prompt that holds images or files to the content of a user message."""

import base64
import mimetypes
from pathlib import Path
from typing import Any

from agentlab.errors import UsageError
from agentlab.plain import to_text

Part = dict[str, Any]
_IMAGE_SIGNATURES = {
    b"\x89PNG\r\n": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF87a": "image/gif",
    b"GIF89a": "image/gif",
}
_MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")


def build_content(prompt: Any) -> str | list[Part]:
    """Return content parts if `prompt` is or lists an image or a PDF, and text otherwise."""
    if isinstance(prompt, str):
        return prompt
    items = prompt if isinstance(prompt, list | tuple) else [prompt]
    media_parts = [_convert_media(item) for item in items]
    if any(media_parts):
        return [part or _convert_text(item) for part, item in zip(media_parts, items, strict=True)]
    return _read_text(prompt) if isinstance(prompt, Path) else to_text(prompt)


def _convert_media(item: Any) -> Part | None:
    """Return `item` as a Chat Completions content part, or None if it is not media."""
    match item:
        case {"type": "image_url" | "input_image", "image_url": str(url)}:
            detail = {"detail": item["detail"]} if "detail" in item else {}
            return {"type": "image_url", "image_url": {"url": url} | detail}
        case (
            {"type": "image_url", "image_url": {"url": _}}
            | {"type": "input_audio", "input_audio": {"data": _}}
            | {"type": "file", "file": {"file_data": _} | {"file_id": _}}
        ):
            return dict(item)
        case {"type": "image", "source": {"media_type": str(media_type), "data": str(data)}}:
            return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{data}"}}
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return {"type": "image_url", "image_url": {"url": url}}
        case Path() if mimetypes.guess_type(item.name)[0] in _MEDIA_TYPES or item.suffix == ".webp":
            return _encode_media(item.read_bytes(), item.name) if item.is_file() else None
        case bytes():
            return _encode_media(item, "document.pdf")
    if hasattr(type(item), "_repr_png_") and isinstance(image := item._repr_png_(), bytes):
        return _encode_media(image, "")
    return None


def _encode_media(data: bytes, file_name: str) -> Part | None:
    if data.startswith(b"%PDF-"):
        url = _build_data_url("application/pdf", data)
        return {"type": "file", "file": {"filename": file_name, "file_data": url}}
    media_type = next((t for start, t in _IMAGE_SIGNATURES.items() if data.startswith(start)), None)
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        media_type = "image/webp"
    if media_type is None:
        return None
    return {"type": "image_url", "image_url": {"url": _build_data_url(media_type, data)}}


def _build_data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _convert_text(item: Any) -> Part:
    match item:
        case {"type": "text", "text": str()}:
            return dict(item)
        case {"type": "input_text", "text": str(text)}:
            return {"type": "text", "text": text}
        case Path():
            return {"type": "text", "text": _read_text(item)}
    return {"type": "text", "text": to_text(item)}


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        problem = "is not UTF-8 text, a PNG, JPEG, GIF or WebP image, or a PDF"
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
    raise UsageError(f"The prompt file {path.name!r} {problem}. Pass str(path) to send its name.")
