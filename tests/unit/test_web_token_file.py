"""The file of `harvester web --token-file`, as people and editors leave it."""

import pytest

from harvester.errors import HarvesterError
from harvester.web import tokens

TOKEN = "0123456789abcdefghijklmn"


def kept(tmp_path, data, mode=0o600):
    (path := tmp_path / "token").write_bytes(data)
    path.chmod(mode)
    return tokens.kept_in(path)


def test_a_new_file_is_private_and_read_again(tmp_path):
    assert tokens.kept_in(tmp_path / "token") == tokens.kept_in(tmp_path / "token") != tokens.new()
    assert (tmp_path / "token").stat().st_mode & 0o077 == 0


def test_a_bom_and_a_line_end_are_no_part_of_the_token(tmp_path):
    assert kept(tmp_path, f"\ufeff{TOKEN}\r\n".encode()) == TOKEN


@pytest.mark.parametrize("data", [b"", b"short", f"{TOKEN}\n{TOKEN}".encode(), TOKEN.encode("utf-16")])
def test_what_is_no_token_is_refused(tmp_path, data):
    with pytest.raises(HarvesterError, match=str(tmp_path)):
        kept(tmp_path, data)


def test_a_file_that_everyone_can_read_is_refused(tmp_path):
    with pytest.raises(HarvesterError, match="chmod"):
        kept(tmp_path, TOKEN.encode(), 0o644)
