"""TorchScript cannot save an attribute named `class`, or in Chinese. Those are saved in hex."""

import keyword
import re

# runtime/weight_updates.cpp has the same.
_PREFIX = "recfuse_hex_"


def saved_name(name: str) -> str:
    def step(text: str) -> str:
        is_odd = keyword.iskeyword(text) or re.search(r'[^ -~]|["\\]', text)
        return _PREFIX + text.encode().hex() if is_odd else text

    return ".".join(map(step, name.split(".")))


def own_name(saved: str) -> str:
    return re.sub(f"{_PREFIX}([0-9a-f]+)", lambda found: bytes.fromhex(found[1]).decode(), saved)
