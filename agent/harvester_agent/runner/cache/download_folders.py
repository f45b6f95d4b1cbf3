"""Knows the folders in `$HOME` where libraries keep the models and datasets that they have downloaded.

A *download* is a file or a whole folder that lies directly in one of `_FOLDERS`, such as one model. It is
kept and given out whole or not at all. All paths here are relative to `$HOME`.
"""

TOP_FOLDERS = frozenset(
    (
        ".cache/huggingface",
        ".cache/torch",
        ".cache/clip",
        ".cache/kagglehub",
        ".cache/modelscope",
        ".cache/pooch",
        ".cache/whisper",
        ".keras/datasets",
        ".keras/models",
    )
)
PARENTS = frozenset(folder.partition("/")[0] for folder in TOP_FOLDERS)
"""These folders hold other things too, which are not kept."""
_FOLDERS = frozenset(
    (
        *TOP_FOLDERS,
        ".cache/huggingface/hub",
        ".cache/huggingface/hub/blobs",
        *(f".cache/huggingface/hub/blobs/{number:02x}" for number in range(256)),
        ".cache/huggingface/datasets",
        ".cache/torch/hub",
        ".cache/torch/hub/checkpoints",
    )
)
_NEVER_KEPT = frozenset(
    (
        ".cache/huggingface/token",
        ".cache/huggingface/stored_tokens",
        ".cache/huggingface/xet",
        ".cache/huggingface/hub/.locks",
    )
)
_UNFINISHED = (".incomplete", ".partial")


def leads_to_downloads(path: str) -> bool:
    return path in PARENTS or path in _FOLDERS


def download_of(path: str) -> str | None:
    """Returns the download that this path is or lies in, unless it is something that is not kept."""
    folder = ""
    for name in path.split("/"):
        inner = f"{folder}/{name}" if folder else name
        if not leads_to_downloads(inner):
            is_litter = inner in _NEVER_KEPT or inner.endswith(".lock") or path.endswith(_UNFINISHED)
            return inner if folder in _FOLDERS and not is_litter else None
        folder = inner
    return None
