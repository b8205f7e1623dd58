"""How `tune` wrote its prompts, so that the tuned model is asked in the same way."""

import dataclasses
import datetime
from collections.abc import Mapping
from typing import Any

SECTION = "anchor_jax"  # Of tokenizer_config.json.
_VERSION = 1


@dataclasses.dataclass(frozen=True)
class PromptFormat:
    """The defaults are those of a checkpoint that `tune` did not write."""

    raw: bool = False
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Of the chat template.
    day: datetime.date | None = None  # For a template that prints the date.

    @classmethod
    def from_json(cls, section: Any) -> "PromptFormat":
        match section:
            case None:
                return cls()
            case {
                "format": version,
                "raw": bool(raw),
                "template_variables": dict(variables),
                "day": str() | None as day,
            } if version == _VERSION:
                return cls(raw, variables, datetime.date.fromisoformat(day) if day else None)
        raise ValueError(
            f"tokenizer_config.json's {SECTION} must have format {_VERSION}, with raw, "
            f"template_variables and day, got {section}"
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "format": _VERSION,
            "raw": self.raw,
            "template_variables": dict(self.variables),
            "day": self.day and self.day.isoformat(),
        }
