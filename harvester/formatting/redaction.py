"""Takes the secrets out of commands and other text that is to be kept on record.

A secret is known by the name that it is given, by its place in a URL, or by the form of a well-known token.
In doubt a value is hidden. One that is a bare argument, with nothing to mark it, cannot be known.
"""

import re
from collections.abc import Iterable, Sequence

HIDDEN = "REDACTED"
COMMAND_LENGTH_MAX = 8000

_SECRET_NAME = re.compile(
    r"(?i:(?:passw(?:or)?d|passphrase|secret|token|credentials?|(?:api|access|secret|private)key)(?![a-z]))"
    r"|(?i:(?<![a-z])(?:pass|pwd?|key|auth(?:orization)?|cookie|sig(?:nature)?|notify|webhook)(?![a-z]))"
    r"|[a-z](?:Key|Pass|Pwd|Auth)(?![a-z])|(?:Password|Secret|Token|password|secret|token)[A-Z]"
)
_PASSWORD_NAME = re.compile(r"pass|pw|secret|credential", re.IGNORECASE)
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*")
_NAME = re.compile(r"[\w.-]+")
_PATH = re.compile(r"(?:/[\w.-]+){2,}/?")
_SCRIPT_FLAG = re.compile(r"-[a-z]*c")
_VARIABLE_FLAGS = ("-e", "--env", "--export", "--setenv", "export", "env")
_LOGIN_FLAGS = ("-u", "-U", "--user", "--proxy-user")
_PASSWORD_FLAGS = {"mysql": "-p", "mysqldump": "-p", "mariadb": "-p", "sshpass": "-p", "login": "-p"}
"""After each of these words, that short option gives a password."""

_ASSIGNS = re.compile(r"""(?:\\?["'])?\]?[ \t]*(?:=(?!=)|:(?!//))[ \t]*""")
_SPACES = re.compile(r"(?:[ \t]|\\\r?\n)+|[\"'],[ \t]*")
_VALUE = re.compile(
    r"(?i:(?:bearer|basic|token) +)?"
    r"""(?:\\".*?(?:\\"|\Z)|"(?:\\.|[^"\\])*"?|'[^']*'?|\$\([^)]*\)?|`[^`]*`?|\\.|[^\s;&|])+""",
    re.DOTALL,
)
_UNNAMED = re.compile(
    r"(?<=://)(?:[^\s/:@]*:(?:(?!://)\S)*|[^\s/]+)(?=@)"  # The login in a URL.
    r"|(?:(?<=hooks\.slack\.com/)|(?<=/api/webhooks/)|(?<=webhook\.office\.com/)|(?<=ntfy\.sh/))[^\s'\"]+"
    r"|\b(?:hv1_|github_pat_|glpat-|sk-|xox[a-z]-|eyJ)[\w.=-]{16,}"
    r"|\b(?:gh[pousr]_|hf_|AKIA)[A-Za-z0-9]{16,}"
)
_KNOWN_LENGTH_MIN = 6
"""A shorter value is likely to appear in a command by chance."""
_TOKEN_LENGTH_MIN = 16
"""People choose short passwords, but the keys and tokens that services issue are at least this long."""


def redact(text: str) -> str:
    """Hides the secrets in a text, which may be a shell script."""
    text = _UNNAMED.sub(HIDDEN, text)
    kept = []
    position = 0
    earlier: list[str] = []
    for name in _NAME.finditer(text):
        if name.start() < position:
            continue
        start = _start_of_secret(text, name, earlier)
        if start is not None and (end := _end_of_secret(text, name, start, earlier)) > start:
            kept += [text[position:start], HIDDEN]
            position = end
        _remember(earlier, name[0])
    return "".join([*kept, text[position:]])


def redact_command(words: Sequence[str], known_secrets: Iterable[str] = ()) -> list[str]:
    """Hides the secrets in a command's words. A very long command is cut short."""
    known = sorted((each for each in known_secrets if len(each) >= _KNOWN_LENGTH_MIN), key=len, reverse=True)
    shown = []
    earlier: list[str] = []
    for word in cut_short(words):
        redacted = _redact_word(word, earlier)
        for secret in known:
            redacted = redacted.replace(secret, HIDDEN)
        shown.append(redacted)
        _remember(earlier, word)
    return shown


def cut_short(words: Sequence[str]) -> list[str]:
    """Keeps the start of a long command. It cuts at a space, since half of a secret may go unrecognised."""
    kept: list[str] = []
    room = COMMAND_LENGTH_MAX
    for word in words:
        if len(word) > room:
            return [*kept, word[: max(0, room)].rpartition(" ")[0] + "..."]
        kept.append(word)
        room -= len(word) + 1
    return kept


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def may_hold_a_secret(name: str, value: str) -> bool:
    """Judges a variable. A short word, a number or a path is taken for a parameter, whatever its name."""
    length_min = _KNOWN_LENGTH_MIN if _PASSWORD_NAME.search(name) else _TOKEN_LENGTH_MIN
    is_a_parameter = len(value) < length_min or value.isdecimal() or bool(_PATH.fullmatch(value))
    return (is_secret_name(name) and not is_a_parameter) or bool(_UNNAMED.search(value))


def _remember(earlier: list[str], word: str) -> None:
    """Keeps the last word, after those before it that name a program with an option for a password."""
    programs = (each.rpartition("/")[2] for each in earlier)
    earlier[:] = [*dict.fromkeys(each for each in programs if each in _PASSWORD_FLAGS), word]


def _redact_word(word: str, earlier: list[str]) -> str:
    previous = earlier[-1] if earlier else ""
    name, equals, _ = word.partition("=")
    if _takes_a_secret(previous, earlier, word):
        return HIDDEN
    if flag := _attached_password_flag(word, earlier):
        return flag + HIDDEN
    if _SCRIPT_FLAG.fullmatch(previous):
        return redact(word)
    if equals and _NAME.fullmatch(name) and _is_assigned_a_secret(name, previous, word):
        return f"{name}={HIDDEN}"
    return redact(word)


def _start_of_secret(text: str, name: re.Match[str], earlier: list[str]) -> int | None:
    """Returns where a secret begins, if this name in the text introduces one."""
    word = name[0]
    if flag := _attached_password_flag(word, earlier):
        return name.start() + len(flag)
    if assigns := _ASSIGNS.match(text, name.end()):
        previous = earlier[-1] if earlier else ""
        is_in_shell_form = assigns[0] == "="
        is_secret = is_in_shell_form and _is_assigned_a_secret(word, previous, _word_at(text, assigns.end()))
        return assigns.end() if is_secret or is_secret_name(word) else None
    spaces = _SPACES.match(text, name.end())
    return spaces.end() if spaces and _takes_a_secret(word, earlier, _word_at(text, spaces.end())) else None


def _end_of_secret(text: str, name: re.Match[str], start: int, earlier: list[str]) -> int:
    """In `'NAME=two words'` the secret goes on to the closing quote, unless the quotes hold a script."""
    quote = text[: name.start()][-1:]
    is_a_script = bool(earlier and _SCRIPT_FLAG.fullmatch(earlier[-1]))
    if quote in ("'", '"') and text[name.end() : start] == "=" and not is_a_script:
        closed_at = text.find(quote, start)
        if closed_at > start:
            return closed_at
    value = _VALUE.match(text, start)
    return value.end() if value else start


def _word_at(text: str, start: int) -> str:
    return text[start : start + 256].partition(" ")[0]


def _is_assigned_a_secret(name: str, previous: str, value: str) -> bool:
    is_a_variable = _VARIABLE.fullmatch(name) or previous in _VARIABLE_FLAGS or name in _VARIABLE_FLAGS
    return bool(is_a_variable) or is_secret_name(name) or (name in _LOGIN_FLAGS and ":" in value)


def _takes_a_secret(flag: str, earlier: list[str], value: str) -> bool:
    is_an_option = flag.startswith("-") and not flag.startswith("--no-") and _NAME.fullmatch(flag)
    if not is_an_option or value.startswith("--"):
        return False
    is_a_password_flag = any(_PASSWORD_FLAGS.get(each) == flag for each in earlier)
    return is_secret_name(flag) or is_a_password_flag or (flag in _LOGIN_FLAGS and ":" in value)


def _attached_password_flag(word: str, earlier: list[str]) -> str | None:
    flags = filter(None, (_PASSWORD_FLAGS.get(each.rpartition("/")[2]) for each in earlier))
    return next((flag for flag in flags if word.startswith(flag) and word != flag), None)
