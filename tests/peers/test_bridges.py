"""Models that the real Megatron-Bridge and ms-swift's bridge built and filled."""

import pytest

from peers.stacks import BRIDGE, SWIFT
from support.corpus import folder_of

pytestmark = pytest.mark.slow

STACKS = {"Bridge": BRIDGE, "Swift": SWIFT}


def _filled(peer, folder, settings):
    from peers import bridges

    return getattr(bridges, peer)(folder, **settings).fill()


def both_ways(peer, folder, settings, out):
    from peers import judging

    built = _filled(peer, folder, settings)
    arch = built.config.architectures[0]
    judging.assert_exports(built.models, built.config, judging.read_folder(folder), out, arch)
    judging.assert_loads(built.models, built.config, folder, arch)


@pytest.mark.parametrize(
    ("peer", "case", "layout"),
    [
        ("Bridge", "text-qwen3next-tp2-ep2", {"tp": 2, "ep": 2}),
        ("Bridge", "text-nemotronh-latent-moe-mtp-tp2", {"tp": 2, "ep": 2}),
        ("Bridge", "vision-qwen25vl-bridge-tp2", {"tp": 2}),
        ("Bridge", "vision-qwen35moe-bridge-tp2-ep2", {"tp": 2, "ep": 2}),
        ("Swift", "text-qwen3next-swift-tp2", {"tp": 2, "pp": 2, "ep": 2}),
        ("Swift", "text-nemotronh-swift-tp2", {"tp": 2, "ep": 2}),
        ("Swift", "vision-qwen25vl-swift-tp2", {"tp": 2}),
    ],
)
def test_exports_and_loads_agree_with_the_peer(peer, case, layout, out):
    STACKS[peer].run(both_ways, peer, folder_of(case) / "expected", {}, out, **layout)
