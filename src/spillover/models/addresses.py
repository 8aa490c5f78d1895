"""Tell a server's address from a model's name, however mistyped, and never repeat its secrets."""

import os
import re

from spillover.core.errors import SpilloverError, require

_FORM = "http://[USER:PASSWORD@]HOST:PORT/v2/models/NAME[?QUERY]"
_ADDRESS = re.compile(
    r"(https?://)(?:[^/?#]*@)?((?:\[[\da-f:.]*]|[\w.-]+)(?::\d+)?(?:/[\w.~%+:,-]*)*)(?:[?#].*)?",
    re.IGNORECASE,
)
_SIGNS_OF_AN_ADDRESS = re.compile(
    r"://|\?|^h?t+p+s?[:;/\\]|:\d+/|/v2/.*[=#]|^[^@]*/v2/models/[^./]*$", re.IGNORECASE
)
_HUB_MODEL = re.compile(r"hf(-hub|_hub)?:[\w.-]+(/[\w.-]+)?(@[\w.-]+)?")


def is_address(source: str) -> bool:
    """Anything that has the signs of one and names no file."""
    if source.lower().startswith(("http://", "https://")):
        return True
    name, at, checkpoint = source.partition("@")
    files = (source, checkpoint, source.rpartition(":")[0], source.partition(":")[2])
    # Unlike Path.exists, this does not raise, and so repeat, a name that is too long.
    if any(map(os.path.exists, filter(lambda file: file.strip("/\\."), files))) or _HUB_MODEL.fullmatch(
        source
    ):
        return False
    return bool(_SIGNS_OF_AN_ADDRESS.search(source) or (at and not _is_architecture(name)))


def _is_architecture(name: str) -> bool:
    import timm

    return bool(re.fullmatch(r"[\w.]+", name)) and timm.is_model(name)


def without_secrets(url: str) -> str:
    """A password or a query may hold a token, so neither is ever shown or saved."""
    match = _ADDRESS.fullmatch(url)
    if not match:
        raise SpilloverError(
            "A model is neither a file that exists nor a server's address. It is not shown, in case it "
            f"holds a secret. Write a checkpoint as TIMM_ARCHITECTURE@FILE, and a server as {_FORM}, "
            "with any / ? # or @ in the password percent-encoded."
        )
    require(re.search(r"/v2/(.+/)?models/[^/]+", match[2]), f"Write a server's model as {_FORM}.")
    return match[1] + match[2]
