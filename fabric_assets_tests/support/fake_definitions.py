"""A code location whose runs start no JVM."""

from fabric_assets import Settings, build_definitions
from fabric_assets_tests.support.fake_spark import ScriptedSpark

settings = Settings.load()
defs = build_definitions(
    settings, ScriptedSpark(folder=str(settings.local_lakehouse))
)
