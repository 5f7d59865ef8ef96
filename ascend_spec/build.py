"""Names this build of the plugin, by its version and its source."""

import hashlib
from functools import cache
from importlib.metadata import version
from pathlib import Path

VERSION = version("ascend-spec")  # It holds the commit's time and hash.


@cache
def build_id() -> str:
    """Returns a name that also differs if the files were edited after the build."""
    package, digest = Path(__file__).parent, hashlib.sha256()
    # In a checkout `ops` is a link, which a search does not follow.
    for source in sorted({*package.rglob("*.py"), *(package / "ops").rglob("*.py")}):
        digest.update(source.read_bytes())
    return f"{VERSION} ({digest.hexdigest()[:12]})"
