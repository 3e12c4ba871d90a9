"""A server that speaks only HTTP/2. It records each request, and echoes its body."""

import http.client
import socketserver

from h2 import config, connection, events

from .web import Request


class Http2(socketserver.BaseRequestHandler):
    def handle(self):
        settings = config.H2Configuration(client_side=False, header_encoding="utf-8")
        self._link, self._requests = connection.H2Connection(settings), {}
        self._link.initiate_connection()
        self.request.sendall(self._link.data_to_send())
        while data := self.request.recv(65536):
            for event in self._link.receive_data(data):
                self._take(event)
            self.request.sendall(self._link.data_to_send())

    def _take(self, event):
        if isinstance(event, events.RequestReceived):
            headers = http.client.HTTPMessage()
            for name, value in event.headers:
                headers[name] = value
            head = (headers[":authority"], headers[":path"], headers[":method"], headers)
            request = Request(*self.server.server_address, *head, tls=True)
            self._requests[event.stream_id] = request
            self.server.outside.requests.append(request)
        elif isinstance(event, events.DataReceived):
            self._requests[event.stream_id].body += event.data
        elif isinstance(event, events.StreamEnded):
            self._link.send_headers(event.stream_id, [(":status", "200")])
            self._link.send_data(event.stream_id, bytes(self._requests[event.stream_id].body))
            self._link.send_headers(event.stream_id, [("grpc-status", "0")], end_stream=True)
