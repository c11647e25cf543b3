"""`anygpu devices`."""

from dataclasses import replace

import anygpu


def test_lists_every_device(cli):
    result = cli("devices")
    assert result.status == 0
    assert anygpu.devices()
    for info in anygpu.devices():
        assert info.id in result.out
        assert info.kind in result.out
    assert "slangpy-vulkan:0" in result.out


def test_explains_what_to_do_with_none(cli, monkeypatch):
    monkeypatch.setattr(anygpu, "devices", lambda api=None: [])
    result = cli("devices")
    assert result.status == 0
    assert "run on the CPU" in result.out
    assert "driver" in result.out


def test_says_how_to_use_a_software_driver(cli, monkeypatch):
    info = replace(anygpu.devices()[0], kind="software", name="[/bold]:cat:")
    monkeypatch.setattr(anygpu, "devices", lambda api=None: [info])
    result = cli("devices")
    assert f"--device {info.id}" in result.out
    assert "[/bold]:cat:" in result.out
