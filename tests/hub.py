"""A Hugging Face hub on loopback: commits, paged listings, redirects, ranges, and faults."""

import hashlib
import io
import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

PAGE = 2  # entries; the real hub's pages hold 1,000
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


class Hub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.heads = {}, {}
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.fault = lambda path: None  # or a status, "cut" or "stall"
        self.ranges = []  # (file, start, stop) of every range delivered

    def publish(self, repo, files):
        listing = [(name, hashlib.sha1(content).hexdigest()) for name, content in files.items()]
        sha = hashlib.sha1(repr((repo, listing)).encode()).hexdigest()
        self.commits[sha], self.heads[repo] = files, sha
        return sha

    def handle_error(self, *_):  # clients are killed in mid-request on purpose
        pass


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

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
            with suppress(OSError):
                self.wfile.write(body)

    def missing(self, what):
        self.reply(404, {"error": what}, {"X-Error-Code": what})

    def do_GET(self):
        url = urlsplit(self.path)
        form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.query, self.fault = parse_qs(url.query or form), self.server.fault(url.path)
        if self.fault == "stall":
            time.sleep(4)
        if isinstance(self.fault, int):
            return self.reply(self.fault, {"error": "try later"})
        parts = unquote(url.path).strip("/").split("/")
        if parts[0] == "cdn":
            return self.content(self.server.commits[parts[1]], "/".join(parts[2:]))
        parts = [part for i, part in enumerate(parts) if i > 1 or part not in ("api", "datasets")]
        repo, (verb, revision, *path) = "/".join(parts[:2]), parts[2:] or ("revision", "main")
        if repo not in self.server.heads:
            return self.missing("RepoNotFound")
        sha = self.server.heads[repo] if revision == "main" else revision
        if sha not in self.server.commits:
            return self.missing("RevisionNotFound")
        files, path = self.server.commits[sha], "/".join(path)
        if verb == "revision":
            siblings = [{"rfilename": name} for name in files]
            return self.reply(200, {"id": repo, "sha": sha, "siblings": siblings})
        if verb == "paths-info":
            known = self.entries(files, "", recursive=True)
            return self.reply(200, [e for e in known if e["path"] in self.query["paths"]])
        if verb == "tree":
            return self.tree(files, path, url.path)
        if path not in files:
            return self.missing("EntryNotFound")
        etag = f'"{hashlib.sha1((sha + path).encode()).hexdigest()}"'
        headers = {"X-Repo-Commit": sha, "ETag": etag}
        if path.endswith((".md", ".json")):  # small files come from the hub, large ones from a CDN
            return self.content(files, path, headers)
        headers |= {"X-Linked-Etag": etag, "X-Linked-Size": len(files[path])}
        return self.reply(
            302, b"", headers | {"Location": f"{self.server.url}/cdn/{sha}/{quote(path)}"}
        )

    do_HEAD = do_POST = do_GET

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
        link = (
            f'<{self.server.url}{address}?recursive={recursive}&cursor={start + PAGE}>; rel="next"'
        )
        more = {"Link": link} if start + PAGE < len(entries) else {}
        return self.reply(200, entries[start : start + PAGE], more)

    def content(self, files, path, headers=None):
        body = files[path]
        if "Range" not in self.headers:
            return self.reply(200, body, headers)
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        start, stop = int(first), min(len(body), int(last or len(body)) + 1)
        if not self.fault:
            self.server.ranges.append((path, start, stop))
        span = {"Content-Range": f"bytes {start}-{stop - 1}/{len(body)}"}
        return self.reply(206, body[start:stop], span | (headers or {}))
