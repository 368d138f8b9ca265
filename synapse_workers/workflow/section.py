"""The base model and the name type that the tables of a workflow file share."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

# The name of a workflow, role, signal or server. Names become parts of queue names and Redis keys.
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,79}$")]


class ConfigSection(BaseModel):
    """An immutable table of a workflow file, which rejects unknown keys, infinities and NaN."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
