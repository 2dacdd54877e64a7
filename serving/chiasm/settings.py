"""Every setting of a server, under the flat names that flags and the settings file use."""

import difflib
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import FieldInfo

from chiasm.defaults import GRPC_PORT, HOST
from chiasm_engine.errors import StartupError
from chiasm_engine.settings import (
    MIB,
    DecoderSettings,
    EncoderSettings,
    IntakeSettings,
    LanguageSettings,
    ModelSettings,
    SettingsPart,
)
from chiasm_engine.validation import explain


class FrontSettings(SettingsPart, frozen=True):
    host: Annotated[str, Meta(description="The address that both ports listen on.")] = HOST
    grpc_port: Annotated[int, Meta(ge=1, le=65535, description="The gRPC port.")] = GRPC_PORT
    http_port: Annotated[int, Meta(ge=1, le=65535, description="The HTTP port.")] = 8000
    served_model_name: Annotated[
        str | None, Meta(description="The model's name in the API. Default: MODEL as given.")
    ] = None
    max_request_bytes: Annotated[
        int, Meta(ge=1, le=2**31 - 1, description="Largest HTTP body or gRPC message.")
    ] = 256 * MIB


class SourceSettings(SettingsPart, frozen=True):
    allowed_media_domains: Annotated[
        tuple[str, ...],
        Meta(description="The only hosts that media URLs may name. Default: any public host."),
    ] = ()
    allowed_local_media_path: Annotated[
        str | None, Meta(description="The folder that file URLs may read. Default: none.")
    ] = None
    media_fetch_timeout: Annotated[
        float, Meta(gt=0, description="Seconds to fetch one URL, redirects included.")
    ] = 30.0


class FleetSettings(SettingsPart, frozen=True):
    encoder: Annotated[
        Literal["disaggregated", "colocated"],
        Meta(description="Run the vision tower on its own replicas, or in the language ones."),
    ] = "disaggregated"
    lm_replicas: Annotated[int, Meta(ge=1, description="Language replicas.")] = 1
    encoder_replicas: Annotated[int, Meta(ge=1, description="Encoder replicas.")] = 1
    replica_wait_timeout: Annotated[
        float, Meta(gt=0, description="Seconds that a request waits for a role to have a replica.")
    ] = 300.0
    shutdown_grace: Annotated[
        float, Meta(ge=0, description="Seconds that requests get to finish when the server stops.")
    ] = 20.0


class Settings(Struct, frozen=True):
    model: ModelSettings
    front: FrontSettings
    fleet: FleetSettings
    language: LanguageSettings
    encoder: EncoderSettings
    intake: IntakeSettings
    sources: SourceSettings
    decoder: DecoderSettings


PARTS: dict[str, type[SettingsPart]] = {f.name: f.type for f in msgspec.structs.fields(Settings)}
FIELDS: dict[str, FieldInfo] = {
    field.name: field for part in PARTS.values() for field in msgspec.structs.fields(part)
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def describe(name: str) -> str:
    return str(FIELDS[name].type.__metadata__[-1].description)


def checked(name: str, value: Any) -> Any:
    """`value` as the setting's type. Numbers may come as text."""
    if name not in FIELDS:
        close = difflib.get_close_matches(name, FIELDS, n=1)
        hint = f" (did you mean {close[0].replace('_', '-')}?)" if close else ""
        raise StartupError(f"there is no such setting{hint}")
    try:
        return msgspec.convert(value, FIELDS[name].type, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(explain(error)) from error


def settings_from(values: Mapping[str, Any]) -> Settings:
    typed = {}
    for name, value in values.items():
        try:
            typed[name] = checked(name, value)
        except StartupError as error:
            raise StartupError(f"{flag(name)}: {error}") from error
    if "model" not in typed:
        raise StartupError("no model was named")
    parts: dict[str, Any] = {
        name: part(**{key: typed[key] for key in part.__struct_fields__ if key in typed})
        for name, part in PARTS.items()
    }
    return Settings(**parts)
