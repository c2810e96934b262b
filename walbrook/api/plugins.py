"""Kafka Connect's routes for plugins, and the validation of a config."""

from typing import Annotated

from fastapi import APIRouter, Body

from schemas.errors import NotFoundError
from walbrook.api.connect_forms import VERSION, GivenConfig, Json, without_nulls
from walbrook.api.worker import ThisWorker
from walbrook.worker.connector_config import CLASSES, KEYS, ConfigError, Key, plugin_named, shown_value

router = APIRouter()

_GROUP = "Walbrook"


def _class_named(plugin: str) -> str:
    if not (found := plugin_named(plugin)):
        raise NotFoundError(f"There is no plugin {plugin}: use {CLASSES[0]}.")
    return found


def _definition(name: str, key: Key, order: int) -> Json:
    return {
        "name": name,
        "type": "PASSWORD" if key.is_secret else "STRING",
        "required": key.is_required,
        "default_value": None,
        "importance": "HIGH" if key.is_required else "MEDIUM",
        "documentation": key.meaning,
        "group": _GROUP,
        "width": "MEDIUM",
        "display_name": name,
        "dependents": [],
        "order": order,
    }


@router.get("/connector-plugins")
@router.get("/connector-plugins/", include_in_schema=False)
def list_plugins() -> list[Json]:
    """The connector's two class names."""
    return [{"class": name, "type": "source", "version": VERSION} for name in CLASSES]


@router.get("/connector-plugins/{plugin}/config")
def describe_config(plugin: str) -> list[Json]:
    """The keys of a config."""
    _class_named(plugin)
    return [_definition(name, key, order) for order, (name, key) in enumerate(KEYS.items())]


@router.put("/connector-plugins/{plugin}/config/validate")
def validate(worker: ThisWorker, plugin: str, given: Annotated[GivenConfig, Body()]) -> Json:
    """Tests a config, against its database too. It answers 200, with the errors by key."""
    config, errors = {"connector.class": _class_named(plugin)} | without_nulls(given), dict[str, str]()
    try:
        worker.pipelines.validate(config)
    except ConfigError as error:
        errors |= error.errors
    keys = KEYS | {name: Key("Not a key of Walbrook's.") for name in errors if name not in KEYS}
    configs = [
        {
            "definition": _definition(name, key, order),
            "value": {
                "name": name,
                "value": shown_value(name, config),
                "recommended_values": key.choices,
                "errors": [errors[name]] if name in errors else [],
                "visible": True,
            },
        }
        for order, (name, key) in enumerate(keys.items())
    ]
    return {"name": _class_named(plugin), "error_count": len(errors), "groups": [_GROUP], "configs": configs}
