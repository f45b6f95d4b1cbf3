"""Decides which files stay behind when a folder is sent: clutter, and secrets."""

import os
import re

from harvester_checkpoint.store.trees import ScannedFile

IGNORE_FILE = ".harvesterignore"

_VERSION_CONTROL = r"\.git|\.hg|\.svn|\.bzr|\.jj"
_CACHES = re.compile(
    r"__pycache__|\.(mypy|pytest|ruff|uv|pip|jupyter|import_linter|grimp)_cache"
    r"|\.ipynb_checkpoints|\.hypothesis|\.[nt]ox"
)
_OUR_OWN = r"\.harvester-\w+\.part|\.harvester-deleted"
_CLUTTER = re.compile(f"{_VERSION_CONTROL}|{_OUR_OWN}")
_TOOLS_IN_DOT_CACHE = re.compile(r"(.*/)?\.cache/(pip|uv|pdm|pypoetry|pre-commit|pylint|black|ccache|clangd)")
"""A `.cache` folder itself travels, since scripts keep their own data in it."""
ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")

_SECRET_NAME = re.compile(
    r".*\.env|\.env\.(?!example$|sample$|template$).*|\.envrc|\.ssh|\.gnupg|\.aws|\.netrc"
    r"|id_(rsa|dsa|ecdsa|ed25519)(_sk)?|.*\.(p12|pfx|ppk)"
)
_SECRET_PATH = re.compile(r"(.*/)?\.cache/huggingface/(token|stored_tokens)")
_KEY_FILE_BYTES_MAX = 32 << 10
_PRIVATE_KEY = re.compile(rb"(^|\")-----BEGIN [A-Z0-9 ]*PRIVATE KEY( BLOCK)?-----", re.MULTILINE)
_PUBLIC_KEY = re.compile(rb"-----BEGIN (CERTIFICATE|[A-Z ]*PUBLIC KEY)")
_REGISTRY_LOGIN = re.compile(rb'"auths"\s*:\s*\{.*"(auth|password|identitytoken)"\s*:\s*"[^"]', re.DOTALL)
"""Docker and Podman keep logins in this form, in a file that may have any name."""


def is_clutter(found: ScannedFile) -> bool:
    """Tells whether this is version control, a known tool's cache, an environment, or Harvester's own."""
    if _CLUTTER.fullmatch(found.name) or is_cache(found.path):
        return True
    return not found.is_file and any(os.path.exists(f"{found.source}/{mark}") for mark in ENVIRONMENT_MARKS)


def is_cache(path: str) -> bool:
    """Tells whether a path in a job's folder is the cache of a known tool."""
    return bool(_CACHES.fullmatch(path.rpartition("/")[2]) or _TOOLS_IN_DOT_CACHE.fullmatch(path))


def is_secret(found: ScannedFile) -> bool:
    if _SECRET_NAME.fullmatch(found.name) or _SECRET_PATH.fullmatch(found.path):
        return True
    if not found.is_file or found.status.st_size > _KEY_FILE_BYTES_MAX or found.name.endswith(".py"):
        return False
    with open(found.source, "rb") as file:
        content = file.read(_KEY_FILE_BYTES_MAX)
    if _is_a_registry_login(content):
        return True
    looks_like_a_key = found.name.endswith((".key", ".pem")) and not _PUBLIC_KEY.search(content)
    return looks_like_a_key or (b"PRIVATE KEY" in content and bool(_PRIVATE_KEY.search(content)))


def _is_a_registry_login(content: bytes) -> bool:
    text = content.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")  # It may be in UTF-16.
    return text.startswith(b"{") and bool(_REGISTRY_LOGIN.search(text))
