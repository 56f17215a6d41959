"""Sends an alert by e-mail, Teams, Slack or plain JSON, with its text as text in each.

It uses the standard library, because it logs no address and renders no Markdown.
"""

import json
import smtplib
import ssl
import urllib.error
import urllib.request
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from email.message import EmailMessage
from email.utils import formatdate, make_msgid
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, SecretStr

from fabric_assets.config import Alerting

_TIMEOUT_SECONDS = 10
# These keep an alert within the 28 KB that Teams takes.
_LINE_LIMIT = 700
_MAX_LINES = 14
_SLACK_BLOCK_LIMIT = 3000  # characters


class Alert(BaseModel):
    """One message to people. A webhook gets these fields as JSON."""

    kind: Literal[
        "failed",
        "late",
        "recovered",
        "warning",
        "restated",
        "unreadable",
        "test",
    ]
    title: str  # holds no text from files or errors
    days: list[str] = []
    causes: list[str] = []
    attempts: int | None = None
    link: str

    @property
    def lines(self) -> list[str]:
        """The text below the title, cut to what every channel takes."""
        lines = [cause[:_LINE_LIMIT] for cause in self.causes[:_MAX_LINES]]
        if self.attempts:
            lines.append(f"Attempts: {self.attempts}")
        return lines


def _teams(alert: Alert) -> dict[str, Any]:
    """The alert as an Adaptive Card."""

    def paragraph(text: str, **style: str) -> dict[str, Any]:
        # A TextRun, unlike a TextBlock, is not Markdown.
        run = {"type": "TextRun", "text": text, **style}
        return {"type": "RichTextBlock", "inlines": [run]}

    card = {
        "type": "AdaptiveCard",
        "version": "1.2",
        "body": [
            paragraph(alert.title, weight="Bolder"),
            *map(paragraph, alert.lines),
        ],
        "actions": [
            {
                "type": "Action.OpenUrl",
                "title": "Open in Dagster",
                "url": alert.link,
            },
        ],
    }
    attachment = {
        "contentType": "application/vnd.microsoft.card.adaptive",
        "content": card,
    }
    return {"type": "message", "attachments": [attachment]}


def _slack(alert: Alert) -> dict[str, Any]:
    """The alert as Slack's blocks, of which only the link is marked up."""

    def plain(text: str) -> dict[str, Any]:
        safe = (
            text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        )
        return {
            "type": "section",
            "text": {
                "type": "plain_text",
                "text": safe[:_SLACK_BLOCK_LIMIT],
                "emoji": False,
            },
        }

    link = {
        "type": "section",
        "text": {"type": "mrkdwn", "text": f"<{alert.link}|Open in Dagster>"},
    }
    return {
        "text": alert.title,
        "blocks": [*map(plain, [alert.title, *alert.lines]), link],
    }


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses redirects.

    A redirected POST would arrive as an empty GET, and count as sent.
    """

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


def _post(
    url: SecretStr,
    render: Callable[[Alert], dict[str, Any]],
    alert: Alert,
) -> None:
    body = json.dumps(render(alert), ensure_ascii=False).encode()
    request = urllib.request.Request(
        url.get_secret_value(),
        body,
        {"Content-Type": "application/json"},
    )
    urllib.request.build_opener(_NoRedirects).open(
        request,
        timeout=_TIMEOUT_SECONDS,
    ).close()


def _email(alerting: Alerting, alert: Alert) -> None:
    recipients = alerting.email_to or []
    message = EmailMessage()
    message["Subject"] = alert.title
    message["To"] = ", ".join(recipients)
    message["From"] = alerting.email_from or recipients[0]
    message["Date"] = formatdate()
    message["Message-ID"] = make_msgid(domain="fabric-assets.invalid")
    message.set_content("\n\n".join([*alert.lines, alert.link]))

    tls = ssl.create_default_context()
    connect: Callable[..., smtplib.SMTP] = smtplib.SMTP
    if alerting.smtp_security == "ssl":
        connect = partial(smtplib.SMTP_SSL, context=tls)
    with connect(
        alerting.smtp_host or "",
        alerting.smtp_port,
        timeout=_TIMEOUT_SECONDS,
    ) as smtp:
        if alerting.smtp_security == "starttls":
            smtp.starttls(context=tls)
        if alerting.smtp_user and alerting.smtp_password:
            smtp.login(
                alerting.smtp_user,
                alerting.smtp_password.get_secret_value(),
            )
        smtp.send_message(message)


def channels(alerting: Alerting) -> dict[str, Callable[[Alert], None]]:
    """For each channel that is set up, by its name, the function that sends by it."""
    senders: dict[str, Callable[[Alert], None]] = {}
    if alerting.email_to:
        senders["e-mail"] = partial(_email, alerting)
    if alerting.teams_url:
        senders["Teams"] = partial(_post, alerting.teams_url, _teams)
    if alerting.slack_url:
        senders["Slack"] = partial(_post, alerting.slack_url, _slack)
    if alerting.webhook_url:
        senders["webhook"] = partial(
            _post,
            alerting.webhook_url,
            Alert.model_dump,
        )
    return senders


def send(
    alerting: Alerting,
    alert: Alert,
    names: Collection[str],
) -> dict[str, str]:
    """Sends to these channels at once, and returns why each that failed did so."""
    sendings = {}
    with ThreadPoolExecutor() as pool:
        for name, send_by_channel in channels(alerting).items():
            if name in names:
                sendings[name] = pool.submit(send_by_channel, alert)
    return {
        name: _without_secrets(error)
        for name, sending in sendings.items()
        if (error := sending.exception())
    }


def _without_secrets(error: BaseException) -> str:
    """Names an error by its type and status alone.

    Its own text may quote the address or the password.
    """
    if isinstance(error, urllib.error.HTTPError):
        error.close()
        return f"HTTP {error.code}"
    if isinstance(error, smtplib.SMTPResponseException):
        return f"{type(error).__name__} {error.smtp_code}"
    reason = getattr(error, "reason", None)
    return type(reason if isinstance(reason, BaseException) else error).__name__
