"""The bounded types of fields. Their limits are checked whenever a message or a record is decoded."""

from typing import Annotated, Literal

from msgspec import Meta

_LARGE = 1 << 61
LONG_TEXT_MAX = 1000
SECONDS_MAX = 1e12

Amount = Annotated[int, Meta(ge=0, le=_LARGE)]
Positive = Annotated[int, Meta(ge=1, le=_LARGE)]
Cpus = Annotated[int, Meta(ge=1, le=1_000_000)]
Gpus = Annotated[int, Meta(ge=0, le=1000)]
ExitCode = Annotated[int, Meta(ge=0, le=255)]
Seconds = Annotated[float, Meta(ge=0, le=SECONDS_MAX)]
ShortText = Annotated[str, Meta(max_length=64)]
LongText = Annotated[str, Meta(max_length=LONG_TEXT_MAX)]
PathText = Annotated[str, Meta(max_length=LONG_TEXT_MAX, pattern=r"\A[^\x00]*\Z")]
Hex = Annotated[str, Meta(pattern=r"\A[0-9a-f]{8,64}\Z")]
Key = Annotated[bytes, Meta(min_length=32, max_length=32)]

Stream = Literal["stdout", "stderr"]
STREAMS: tuple[Stream, Stream] = ("stdout", "stderr")
