"""The trainers that start from what unshard writes, or call it."""

from peers.stacks import BRIDGE_06, NEWEST, megatron_core

MEGATRON_LM = NEWEST.plus(preload=("support.megatron_lm",))
# verl imports these, and its engines do without them.
_VERL = {
    "preload": ("support.verl_engine",),
    "hollow": ("ray", "tensordict", "codetiming", "orjson", "pandas", "cachetools"),
}
VERL_071 = megatron_core("0.16.1").plus("verl==0.7.1", "mbridge==0.15.1", **_VERL)
VERL_091 = BRIDGE_06.plus("verl==0.9.1", **_VERL)
