"""Values computed independently of JAX."""

import json
from pathlib import Path

_BLOCKS = json.loads((Path(__file__).parent / "reference_values.json").read_text())


def cases(block):
    return _BLOCKS[block]["cases"]
