"""A Hugging Face hub on loopback: commits, paged listings, a quota, signed URLs, and faults."""

import hashlib
import io
import json
import math
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

FINEWEB_CARD = """---
configs:
- config_name: default
  data_files: [{split: train, path: data/*/*}]
- config_name: sample-10BT
  data_files: [{split: train, path: sample/10BT/*}]
- config_name: sample-100BT
  data_files: [{split: train, path: sample/100BT/*}]
---
"""


def parquet(texts, rows_per_group=10, column="text"):
    import pyarrow as pa
    import pyarrow.parquet as pq

    file, ids = io.BytesIO(), [f"<urn:uuid:{i}>" for i in range(len(texts))]
    columns = {column: texts, "id": ids, "url": ids, "token_count": list(range(len(texts)))}
    pq.write_table(pa.table(columns), file, row_group_size=rows_per_group)
    return file.getvalue()


def fineweb(files):
    """Parquet files, as bytes, in FineWeb's layout."""
    shards = {f"sample/100BT/000_{i:05d}.parquet": content for i, content in enumerate(files)}
    return shards | {"README.md": FINEWEB_CARD.encode(), "data/CC-MAIN/other.parquet": b"not this"}


class Server(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), Handler)
        self.hub, self.url = hub, f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_):  # clients are killed in mid-request on purpose
        pass


class Hub:
    def __init__(self):
        self.commits, self.heads, self.guard = {}, {}, threading.Lock()
        self.reset()
        self.url, self.cdn_url = Server(self).url, Server(self).url

    def reset(self):
        self.fault = lambda path: None  # or a status, "cut" or "stall"
        self.page = 2  # entries of a listing; the real hub's pages hold 1,000
        self.latency = 0.0  # seconds before each reply
        self.quota, self.window = None, 300  # resolves allowed in so many seconds
        self.lifetime = 3600  # seconds for which a signed URL works
        self.key = 0  # signs the URLs: another one ends them all
        self.binds_range = False  # a signed URL serves only the Range that /resolve/ was sent
        self.ranges = []  # (file, start, stop) of every range delivered
        self.resolves = []  # the time of each, refused or not
        self.counts = Counter()  # of requests by kind, and of bytes
        self.window_end, self.used = 0.0, 0

    def count(self, kind, amount=1):
        with self.guard:
            self.counts[kind] += amount

    def spend(self):
        """One resolve: whether the quota allows it, and the headers that the real hub adds."""
        with self.guard:
            self.resolves.append(now := time.time())
            if self.quota is None:
                return True, {}
            if now >= self.window_end:
                self.window_end, self.used = now + self.window, 0
            self.used += 1
            left, seconds = max(0, self.quota - self.used), math.ceil(self.window_end - now)
            return self.used <= self.quota, {
                "RateLimit": f'"resolvers";r={left};t={seconds}',
                "RateLimit-Policy": f'"fixed window";"resolvers";q={self.quota};w={self.window}',
            }

    def publish(self, repo, files):
        listing = [(name, hashlib.sha1(content).hexdigest()) for name, content in files.items()]
        sha = hashlib.sha1(repr((repo, listing)).encode()).hexdigest()
        self.commits[sha], self.heads[repo] = files, sha
        return sha


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    @property
    def hub(self):
        return self.server.hub

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.fault == "cut":
            body, self.close_connection = body[: len(body) // 2], True
        if self.command != "HEAD":
            self.hub.count("bytes", len(body))
            with suppress(OSError):
                self.wfile.write(body)

    def missing(self, what):
        self.reply(404, {"error": what}, {"X-Error-Code": what})

    def do_GET(self):
        url = urlsplit(self.path)
        form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.query, self.fault = parse_qs(url.query or form), self.hub.fault(url.path)
        time.sleep(self.hub.latency + 4 * (self.fault == "stall"))
        if isinstance(self.fault, int):
            return self.reply(self.fault, {"error": "try later"})
        parts = unquote(url.path).strip("/").split("/")
        if parts[0] == "cdn":
            return self.signed(self.hub.commits[parts[1]], "/".join(parts[2:]))
        parts = [part for i, part in enumerate(parts) if i > 1 or part not in ("api", "datasets")]
        repo, (verb, revision, *path) = "/".join(parts[:2]), parts[2:] or ("revision", "main")
        self.hub.count("resolve" if verb == "resolve" else "api")
        if repo not in self.hub.heads:
            return self.missing("RepoNotFound")
        sha = self.hub.heads[repo] if revision == "main" else revision
        if sha not in self.hub.commits:
            return self.missing("RevisionNotFound")
        files, path = self.hub.commits[sha], "/".join(path)
        if verb == "revision":
            siblings = [{"rfilename": name} for name in files]
            return self.reply(200, {"id": repo, "sha": sha, "siblings": siblings})
        if verb == "paths-info":
            known = self.entries(files, "", recursive=True)
            return self.reply(200, [e for e in known if e["path"] in self.query["paths"]])
        if verb == "tree":
            return self.tree(files, path, url.path)
        allowed, limits = self.hub.spend()
        if not allowed:
            self.hub.count("over quota")
            return self.reply(429, {"error": "rate limit"}, limits)
        if path not in files:
            return self.missing("EntryNotFound")
        etag = f'"{hashlib.sha1((sha + path).encode()).hexdigest()}"'
        headers = {"X-Repo-Commit": sha, "ETag": etag} | limits
        if path.endswith((".md", ".json")):  # small files come from the hub, large ones from a CDN
            return self.content(files, path, headers)
        headers |= {"X-Linked-Etag": etag, "X-Linked-Size": len(files[path])}
        signature = f"Expires={math.ceil(time.time() + self.hub.lifetime)}&Key={self.hub.key}"
        if self.hub.binds_range and "Range" in self.headers:
            signature += f"&Range={quote(self.headers['Range'])}"
        location = f"{self.hub.cdn_url}/cdn/{sha}/{quote(path)}?{signature}"
        return self.reply(302, b"", headers | {"Location": location})

    do_HEAD = do_POST = do_GET

    def signed(self, files, path):
        self.hub.count("cdn")
        self.hub.count("tokens sent to the cdn", "Authorization" in self.headers)
        if time.time() > int(self.query["Expires"][0]) or self.query["Key"] != [str(self.hub.key)]:
            self.hub.count("expired")
            return self.reply(403, b"<Error><Code>AccessDenied</Code></Error>")
        if self.query.get("Range") not in (None, [self.headers["Range"]]):
            return self.reply(403, b"Auth failed: invalid range")
        return self.content(files, path)

    def entries(self, files, folder, recursive):
        prefix, found = folder + "/" * bool(folder), {}
        for name in (name for name in files if name.startswith(prefix)):
            parts = name.removeprefix(prefix).split("/")
            for depth in range(1, len(parts) + 1 if recursive else 2):
                path = prefix + "/".join(parts[:depth])
                kind, size = ("file", len(files[path])) if path in files else ("directory", 0)
                found[path] = {"type": kind, "path": path, "size": size, "oid": "0" * 40}
        return [found[path] for path in sorted(found)]

    def tree(self, files, folder, address):
        recursive = self.query.get("recursive", ["false"])[0].lower() in ("true", "1")
        entries = self.entries(files, folder, recursive)
        start = int(self.query.get("cursor", [0])[0])
        if not entries:
            return self.missing("EntryNotFound")
        cursor = start + self.hub.page
        link = f'<{self.hub.url}{address}?recursive={recursive}&cursor={cursor}>; rel="next"'
        more = {"Link": link} if cursor < len(entries) else {}
        return self.reply(200, entries[start:cursor], more)

    def content(self, files, path, headers=None):
        body = files[path]
        if "Range" not in self.headers:
            return self.reply(200, body, headers)
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        start, stop = int(first), min(len(body), int(last or len(body)) + 1)
        if not self.fault:
            self.hub.ranges.append((path, start, stop))
        span = {"Content-Range": f"bytes {start}-{stop - 1}/{len(body)}"}
        return self.reply(206, body[start:stop], span | (headers or {}))
