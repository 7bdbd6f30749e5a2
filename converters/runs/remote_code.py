"""Whether the code that a config names has come along. It is read as text, and never run."""

import re
from collections.abc import Mapping

from unshard.converters.configs.hf_config import Config, levels
from unshard.converters.storage.hf_files import SideFile, contents_of

_SIBLING = re.compile(rb"^\s*from\s+\.(\w+)\s+import", re.MULTILINE)


def missing_code(config: Config, files: Mapping[str, SideFile]) -> list[str]:
    """The modules that `auto_map` needs, directly or by import, and that the files lack."""
    maps = (level.get("auto_map") for level in levels(config))
    classes = (name for found in maps if isinstance(found, dict) for name in found.values())
    # `repo--module.Class` is fetched from that repository.
    own = (name for name in classes if isinstance(name, str) and "--" not in name)
    needed = [f"{name.rpartition('.')[0]}.py" for name in own]
    for module in needed:
        imported = _SIBLING.findall(contents_of(files[module])) if module in files else ()
        needed += {f"{name.decode()}.py" for name in imported}.difference(needed)
    return sorted(set(needed) - files.keys())
