"""Ends a run with the plug-in tests.targets.vkd3d, and checks what its tests have reached."""

from tests.targets import corpus, vkd3d


def test_every_portable_kernel_has_passed_on_direct3d():
    assert not corpus.portable_files() - vkd3d.passed_files
