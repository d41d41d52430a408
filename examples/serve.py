"""Recommendations over HTTP: `python examples/serve.py MODEL [PORT]`.

    GET /?id=35&top=5                              a known node
    GET /?seen=8&seen=16&where=genre=Horror        a new visitor, and a filter

It listens on this machine alone, and has no authentication.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import biggae


def server_for(model: biggae.TrainedModel, port: int) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            query = parse_qs(urlsplit(self.path).query)
            try:
                top = min(int(query.get("top", ["10"])[0]), 1000)
                seen = [("visitor", node) for node in query.get("seen", [])]
                who = {"history": seen} if seen else {"ids": query.get("id", [])}
                found = model.recommend(**who, top=top, where=query.get("where"), explain=True)
                status, answer = 200, found.to_pylist()
            except ValueError as error:  # biggae.UserError is one
                status, answer = 400, {"error": str(error)}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


if __name__ == "__main__":
    server_for(biggae.load(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 8000).serve_forever()
