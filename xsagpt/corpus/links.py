"""What the processes that share a cache know of the hub: signed URLs, and when its quota is spent.

The hub counts each /resolve/ of a file against a quota, and answers with a signed URL on a CDN.
Reading from that URL again is not counted.
"""

import json
import random
import time
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from xsagpt.corpus.cache import keep
from xsagpt.files import digest, read_json

LIFETIME = 3600.0  # seconds, for a URL that does not say


def lifetime(signed: str) -> float:
    expires = parse_qs(urlsplit(signed).query).get("Expires", [""])[0]
    left = int(expires) - time.time() if expires.isdigit() else 0
    return left if left > 0 else LIFETIME  # if not, this machine's clock is wrong


class Links:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def write(self, name: str, value: dict[str, Any]) -> None:
        # A signed URL opens a private data set to whoever can read it.
        keep(self.folder / f"{digest(name)}.json", json.dumps(value).encode(), mode=0o600)

    def read(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / f"{digest(name)}.json")

    def get(self, url: str, since: float = 0) -> str | None:
        """One that is due for renewal is still worth a try while the quota is spent."""
        link = self.read(url)
        if link and link["got"] >= since and (time.time() < link["renew"] or self.held_for()):
            return link["signed"]
        return None

    def put(self, url: str, signed: str) -> None:
        """Renewed at a random age: URLs that were signed together would all expire together."""
        age = lifetime(signed) * random.SystemRandom().uniform(0.2, 1)
        self.write(url, {"signed": signed, "got": time.time(), "renew": time.time() + age})

    def drop(self, url: str) -> None:
        self.write(url, {})

    def hold(self, seconds: float) -> None:
        self.write("quota", {"until": time.time() + seconds})

    def held_for(self) -> float:
        return max(0.0, self.read("quota").get("until", 0) - time.time())
