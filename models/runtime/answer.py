"""One sequence's new text, which ends before the first of some strings."""

from collections.abc import Iterable

from anchor_jax.models.tokenizer import Pieces, Tokenizer


def checked_stops(stop_strings: str | Iterable[str]) -> list[str]:
    stops = [stop_strings] if isinstance(stop_strings, str) else list(stop_strings)
    if not all(isinstance(x, str) and x for x in stops):
        raise ValueError(f"stop_strings must be strings, none of them empty, got {stops!r}")
    return stops


class Answer:
    """With `goes_on`, the text is what the tokens add to a prompt's text."""

    def __init__(self, tokenizer: Tokenizer, stops: list[str], goes_on: bool = False) -> None:
        self._pieces = Pieces(tokenizer, goes_on)
        self._stops = stops
        self._spellings = tokenizer._controls.markup
        self._certain = ""  # The start of the text, which no later token can change.
        self._taken = 0  # How many characters `take` has returned.
        self.text = ""
        self.is_stopped = False
        self.markup: set[int] = set()  # Where in the text the markup tokens start.

    def add(self, token: int) -> None:
        # A stop that ends in the new text can start no earlier than this.
        longest_stop = max(map(len, self._stops), default=0)
        searched = max(len(self._certain) - longest_stop, 0)
        self._certain += self._pieces.add(token)
        self.text = self._certain + self._pieces.rest()
        if token in self._spellings:
            self.markup.add(self.text.rfind(self._spellings[token]))
        if found := [at for x in self._stops if (at := self.text.find(x, searched)) >= 0]:
            self.text = self.text[: min(found)]
            self.is_stopped = True

    def take(self, has_ended: bool) -> str:
        """The text since the last call, less what may yet change or turn out to start a stop."""
        end = len(self.text)
        if not has_ended:
            starts = (
                n for x in self._stops for n in range(len(x)) if self._certain.endswith(x[:n])
            )
            end = min(len(self._certain) - max(starts, default=0), end)
        piece = self.text[self._taken : end]
        self._taken = max(end, self._taken)
        return piece
