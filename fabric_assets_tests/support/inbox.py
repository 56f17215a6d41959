"""An SMTP server and a webhook on loopback, which keep what they are sent."""

import json
from email import message_from_bytes, policy

from aiosmtpd.controller import Controller

from fabric_assets_tests.support.azurite import free_port
from fabric_assets_tests.support.standin.server import serve, stop


class Inbox:
    def __init__(self):
        self.emails = []
        self.posts = []
        self.down = set()
        self._smtp = Controller(self, hostname="127.0.0.1", port=free_port())
        self._smtp.start()
        self._http = serve(self._respond)
        self.settings = {
            "alert_email_to": "ops@example.org",
            "alert_smtp_host": "127.0.0.1",
            "alert_smtp_port": self._smtp.port,
            "alert_smtp_security": "none",
            "alert_webhook_url": self.url("webhook"),
        }

    def url(self, channel):
        return f"{self._http.url}/{channel}?signature=SECRET"

    def to(self, channel):
        return [body for name, body in self.posts if name == channel]

    async def handle_DATA(self, server, session, envelope):
        self.emails.append(
            message_from_bytes(envelope.content, policy=policy.default)
        )
        return "250 OK"

    def _respond(self, request):
        if request.path[1:] in self.down:
            return 503, {}, b""
        self.posts.append((request.path[1:], json.loads(request.body)))
        return 202, {}, b""

    def close(self):
        self._smtp.stop()
        stop(self._http)
