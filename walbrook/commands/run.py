"""`walbrook run` and `walbrook produce`."""

from schemas.settings import SIMPLE_SETTINGS, Settings
from walbrook.options import with_settings


@with_settings(*SIMPLE_SETTINGS)
def run(settings: Settings) -> None:
    """Copy the tables into the lake, and keep them equal.

    \b
    walbrook run --source postgresql://me@localhost/shop --lake ./lake --tables 'public.*'
    """
    from walbrook.supervisor import Supervisor

    assert settings.dsn and settings.lake_root
    Supervisor(settings, applies=True).run()


@with_settings(*SIMPLE_SETTINGS)
def produce(settings: Settings) -> None:
    """Run only the producer: PostgreSQL to Kafka."""
    from walbrook.supervisor import Supervisor

    Supervisor(settings, applies=False).run()
