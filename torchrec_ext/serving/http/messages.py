"""The JSON bodies of requests and responses, which are also the OpenAPI schemas.

Raw values are typed only for the schema. The feature pipeline validates them, as it does for
`Scorer`, so nothing here coerces or rounds one.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SkipValidation, ValidationError
from pydantic_core import from_json

from torchrec_ext.errors import UserError

Id = str | int
Record = dict[str, Any]
Table = Annotated[list[Id | Record] | Record, SkipValidation]
_TABLE_FORMS = "A list of IDs or of objects, or an object of columns, which is the fastest."


class InvalidJsonError(UserError):
    """A request body is not JSON."""


class UserRequest(BaseModel):
    """The fields that describe one user at one moment."""

    model_config = ConfigDict(extra="forbid", strict=True)

    user: Annotated[Id | Record | None, SkipValidation] = Field(
        None, description="An ID, or an object of the ID and attributes. By default, anonymous."
    )
    history: Table | None = Field(None, description=f"The user's events. {_TABLE_FORMS}")
    time: Annotated[str | float | None, SkipValidation] = Field(
        None, description="A time in the training log's format and unit. By default, now."
    )


class ScoreRequest(UserRequest):
    """One user's candidates. Values are raw, under the log's column names."""

    candidates: Table = Field(description=_TABLE_FORMS)
    context: Annotated[Record | None, SkipValidation] = Field(
        None, description="Columns that all the candidates share."
    )


class RetrieveRequest(UserRequest):
    """One user whose best items to find. Values are raw, under the log's column names."""

    k: int = Field(10, ge=1, description="The number of items.")
    exclude: Table | None = Field(None, description=f"Items to omit. {_TABLE_FORMS}")


class ScoreResponse(BaseModel):
    """Scores in the order of the candidates."""

    scores: dict[str, list[float]] = Field(description="Each task's probabilities.")
    combined: list[float] = Field(description="Their mean under model.serving_weights.")
    export: str = Field(description="The ID of the export that computed them.")


class RetrieveResponse(ScoreResponse):
    """Items and their scores, in descending order."""

    items: list[str] = Field(description="The IDs as text, which keeps 64-bit IDs exact.")


class HealthResponse(BaseModel):
    """The export that is being served."""

    status: Literal["ok"] = "ok"
    export: str = Field(description="A digest of the export's files.")
    reload_error: str | None = Field(description="Why the newest export is not being served.")
    tasks: list[str]
    history_columns: list[str] = Field(description="The columns that events must have.")
    candidate_columns: list[str] = Field(description="Those of the candidates or the context.")


class ErrorResponse(BaseModel):
    """The cause of an error, which starts with the field if one is invalid."""

    detail: str


def parse_request[T: UserRequest](request_type: type[T], body: bytes) -> T:
    """Parses a body. Integers of any size stay exact, and ``NaN`` is a missing value."""
    try:
        document = from_json(body.removeprefix(b"\xef\xbb\xbf"), cache_strings="keys")
    except ValueError as error:
        raise InvalidJsonError(f"the body is not valid UTF-8 JSON: {error}") from None
    expected = ", ".join(request_type.model_fields)
    if not isinstance(document, dict):
        raise UserError(f"the body must be a JSON object with the fields {expected}")
    # Pydantic would build an error for each of any number of unknown fields.
    for name in document:
        if name not in request_type.model_fields:
            raise UserError(f"unknown field {name!r:.200}; expected {expected}")
    try:
        return request_type.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{first['loc'][0]}: {first['msg']}") from None
