"""`walbrook check`."""

import dataclasses
import json

import typer

from schemas.errors import UsageError, WalbrookError
from schemas.settings import SIMPLE_SETTINGS, Settings
from schemas.wording import printable
from walbrook.options import AsJson, with_settings


@with_settings(*SIMPLE_SETTINGS)
def check(settings: Settings, as_json: AsJson = False) -> None:
    """Test the settings, server, role and tables. Changes nothing.

    Each finding comes with the SQL that fixes it. Exits 2 if the pipeline cannot start, and 1 if some table cannot.
    """
    from producer.checks import Severity, check_source
    from walbrook.preflight import findings

    found = check_source(settings) + findings(settings, applies=True)
    severities = {finding.severity for finding in found}
    if as_json:
        print(json.dumps({"findings": [dataclasses.asdict(finding) for finding in found]}, indent=2))
    else:
        for finding in found:
            print(f"{finding.severity}: {printable(finding.message)}")
    if Severity.ERROR in severities:
        raise typer.Exit(UsageError.exit_status)
    if Severity.TABLE in severities:
        raise typer.Exit(WalbrookError.exit_status)
    if not as_json:
        print("Ready to run.")
