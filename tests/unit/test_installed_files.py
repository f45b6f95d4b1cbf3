"""A file that the installer writes is whole, and has its mode, from the moment that it has its name."""

import os
import stat

from harvester_agent.install.steps import Files

NOBODY = 65534


def test_a_file_has_its_text_and_mode_before_it_has_its_name(tmp_path, monkeypatch):
    rule = tmp_path / "rules.d/60-harvester.rules"
    first_sights = []
    replace = os.replace

    def replace_and_look(source, target):
        replace(source, target)
        if rule.exists():
            first_sights.append((rule.read_text(), stat.S_IMODE(rule.stat().st_mode)))

    monkeypatch.setattr(os, "replace", replace_and_look)
    files = Files(tmp_path / "program")
    files.write(rule, "text").do()
    assert first_sights == [("text", 0o644)]
    assert os.listdir(rule.parent) == [rule.name]

    assert files.update(rule, "text") == []
    rule.chmod(0o600)
    assert len(files.update(rule, "text")) == 1


def test_a_file_in_a_closed_folder_is_planned_without_root(tmp_path):
    """Only polkit may enter its folder of rules, and a dry run needs no root."""
    rule = tmp_path / "rules.d/60-harvester.rules"
    files = Files(tmp_path / "program")
    files.write(rule, "text").do()
    rule.parent.chmod(0)
    account = os.geteuid()
    os.seteuid(account or NOBODY)
    try:
        plan = files.update(rule, "text")
    finally:
        os.seteuid(account)
        rule.parent.chmod(0o700)
    assert [step.what for step in plan] == [f"write {rule}"]
