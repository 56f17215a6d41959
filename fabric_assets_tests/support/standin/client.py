"""The product's resource, with a fake credential and a clock that hurries."""

import math
import time
import uuid

from azure.core.credentials import AccessToken

from fabric_assets import FabricSparkResource

SECRET = "t0ps3cret"
SCOPES = {
    "https://api.fabric.microsoft.com/.default": "api",
    "https://storage.azure.com/.default": "storage",
}


class FakeCredential:
    def __init__(self, lifetime):
        self.lifetime = lifetime

    def get_token(self, scope):
        token = f"{SECRET}-{SCOPES[scope]}-{time.time()}-{uuid.uuid4().hex}"
        return AccessToken(token, int(time.time() + self.lifetime))


class FastClock:
    """Shared within a process, so that the stand-in can tell when each request came."""

    time = 0.0

    def __init__(self, real_pause):
        self.real_pause = real_pause

    def now(self):
        return FastClock.time

    def sleep(self, seconds):
        # Floats hold such steps exactly, so a wait measures the same after any earlier tests.
        FastClock.time += math.ceil(seconds * 1024) / 1024
        # The same for each poll, however split.
        time.sleep(self.real_pause * min(1, seconds / 15))


class StandInResource(FabricSparkResource):
    token_lifetime: int = 3600
    real_pause: float = 0.01

    def make_credential(self):
        return FakeCredential(self.token_lifetime)

    def make_clock(self):
        return FastClock(self.real_pause)
