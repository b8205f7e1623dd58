"""How `tune` wrote its prompts, so that the tuned model is asked in the same way."""

import dataclasses
import datetime
from collections.abc import Mapping

SECTION = "anchor_jax"  # Of tokenizer_config.json.
_VERSION = 1


@dataclasses.dataclass(frozen=True)
class PromptFormat:
    """The defaults are those of a checkpoint that `tune` did not write."""

    raw: bool = False
    variables: Mapping[str, object] = dataclasses.field(default_factory=dict)  # The template's.
    day: datetime.date | None = None  # For a template that prints the date.

    @classmethod
    def from_json(cls, section: object) -> "PromptFormat":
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

    def to_json(self) -> dict[str, object]:
        return {
            "format": _VERSION,
            "raw": self.raw,
            "template_variables": dict(self.variables),
            "day": self.day and self.day.isoformat(),
        }
