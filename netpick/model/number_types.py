"""Numeric field types whose range is validated when a message or a saved file is decoded."""

from typing import Annotated

from msgspec import Meta

type NonNegativeInt = Annotated[int, Meta(ge=0)]
type NonNegativeFloat = Annotated[float, Meta(ge=0)]
