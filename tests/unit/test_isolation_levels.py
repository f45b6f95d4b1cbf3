"""The forms of a level of isolation that an agent tries."""

import shutil

import pytest

from harvester_agent.isolation import linux


@pytest.mark.parametrize(("has_device", "own_networks"), [(True, [True, False]), (False, [False])])
def test_a_network_of_its_own_needs_the_tun_device(tmp_path, monkeypatch, caplog, has_device, own_networks):
    device = tmp_path / "tun"
    if has_device:
        device.touch()
    monkeypatch.setattr(linux, "_TUN_DEVICE", str(device))
    monkeypatch.setattr(shutil, "which", lambda name: f"/usr/bin/{name}")

    forms = linux.Levels(None, []).by_name["bubblewrap"]()
    assert [form.has_own_network for form in forms] == own_networks
    assert (f"cannot open {device}" in caplog.text) != has_device
