"""Control tokens, and who may write them.

A chat template may write any of them. An assistant may write *markup*: those that are not flagged
special, such as `</think>`. Whatever else spells one is text.

The encoder never matches a control token's spelling. It matches a secret *alias*, which is put in
the spelling's place only where the author had the right to it.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import tokenizers

from anchor_jax.models.messages import Message

# The field of an answer that spells markup in ordinary tokens. It maps each such spelling to a flag
# for every time that it occurs: true where it is a quotation, and false where it is the token.
QUOTED = "quoted"
type Quoted = Mapping[str, list[bool]]

# Gemma has tokens for these, and they are a document's own text.
_HTML = re.compile(
    r"</?([abisu]|h[1-6]|t[rhd]|t(head|body|foot)|table|caption|blockquote|strong|em|su[bp]|code"
    r"|html|body|img|span|[uo]l|li|div|iframe|footer|bbox)>"
)


class Controls:
    """Those of one tokenizer.

    Attributes:
        special: The ids that decoding leaves out.
        markup: The other control tokens' spellings, by id. Some families leave them unflagged.
    """

    def __init__(
        self, backend: tokenizers.Tokenizer, named: Collection[str], template: str
    ) -> None:
        added = backend.get_added_tokens_decoder()
        self.special = {n for n, x in added.items() if x.special or x.content in named}
        self.markup = {
            n: x.content
            for n, x in added.items()
            if n not in self.special and _is_markup(x.content, template)
        }
        tokens = {n: added[n] for n in sorted({*self.special, *self.markup})}

        # In digits, which no filter of a template changes or escapes.
        self._secret = str(secrets.randbits(64))
        self._aliases = {x.content: f"<{self._secret}:{n}>" for n, x in tokens.items()}
        self._encoder = tokenizers.Tokenizer.from_str(backend.to_str())
        self._encoder.add_special_tokens([_like(x, x.content, True) for x in tokens.values()])
        self._encoder.encode_special_tokens = True
        self._encoder.add_tokens([_like(x, self._aliases[x.content]) for x in tokens.values()])
        self._real_ids = {
            self._encoder.token_to_id(self._aliases[x.content]): n for n, x in tokens.items()
        }

        firsts = {spelling[0] for spelling in self._aliases}
        self._control = _any_of(self._aliases)
        self._markup = _any_of(self.markup.values())
        # One character each: the first of a whole spelling; or a `<` or the like, wherever it is.
        self._start = re.compile(f"(?={_any_of(firsts).pattern})(?={self._control.pattern})(?s:.)")
        brackets = _any_of(x for x in firsts if not (x.isalnum() or x.isspace()))
        self._bracket = re.compile(f"{brackets.pattern}|{self._start.pattern}")

    def encode(self, text: str, special_tokens: bool) -> list[int]:
        """Its only control tokens are aliases, and with `special_tokens` those around a text."""
        tokens = self._encoder.encode(text, add_special_tokens=special_tokens).ids
        return [self._real_ids.get(token, token) for token in tokens]

    def rendered(
        self,
        render: Callable[[list[Message], dict[str, object]], str],
        messages: list[Message],
        variables: Mapping[str, object],
    ) -> str:
        """A template's text for `encode`.

        The template gets the strings as they are, but for the first character of each spelling that
        must stay text. It could still make one, by joining or editing harmless strings. So it runs
        again with every bracket hidden, and that text stands if the control tokens differ.
        """

        def hiding(pattern: re.Pattern[str]) -> str:
            given = {
                name: x if name.endswith("_token") else self._hidden(x, pattern)
                for name, x in variables.items()
            }
            return render([self._message(x, pattern) for x in messages], given)

        faithful = hiding(self._start)
        guarded = hiding(self._bracket)
        is_safe = self._control.findall(faithful) == self._control.findall(guarded)
        text = self._control.sub(lambda x: self._aliases[x[0]], faithful if is_safe else guarded)
        return re.sub(rf"\({self._secret}:(\d+)\)", lambda x: chr(int(x[1])), text)

    def answer(self, text: str, quoted: Quoted | None = None) -> str:
        """An assistant's text for `encode`."""
        runs = self._runs(text, quoted or {})
        return "".join(self._aliases[run] if is_markup else run for run, is_markup in runs)

    def quoted_in(self, text: str, written: Collection[int]) -> Quoted:
        """Of an answer in which the model wrote markup tokens at the offsets `written`."""
        flags: dict[str, list[bool]] = {}
        for match in self._markup.finditer(text):
            flags.setdefault(match[0], []).append(match.start() not in written)
        return {spelling: x for spelling, x in flags.items() if any(x)}

    def _message(self, message: Message, pattern: re.Pattern[str]) -> Message:
        fields = {name: x for name, x in message.items() if name != QUOTED}
        hidden = self._hidden(fields, pattern)
        if message["role"] == "assistant" and "content" in message:
            # Templates look for its markup, as Qwen3's does to drop earlier thoughts.
            hidden["content"] = self._hidden(message["content"], pattern, message.get(QUOTED) or {})
        return hidden

    def _hidden(self, value: object, pattern: re.Pattern[str], quoted: Quoted | None = None) -> Any:
        """With a placeholder for each character that `pattern` matches, in every string.

        An assistant's content comes with `quoted`, and keeps the rest of its markup.
        """
        if isinstance(value, dict):
            return {
                self._hidden(name, pattern): self._hidden(x, pattern, quoted)
                for name, x in value.items()
            }
        if isinstance(value, list | tuple):
            return type(value)(self._hidden(x, pattern, quoted) for x in value)
        if not isinstance(value, str):
            return value
        runs = [(value, False)] if quoted is None else self._runs(value, quoted)
        return "".join(
            run if is_markup else pattern.sub(lambda x: f"({self._secret}:{ord(x[0])})", run)
            for run, is_markup in runs
        )

    def _runs(self, text: str, quoted: Quoted) -> Iterator[tuple[str, bool]]:
        """An assistant's text in pieces, each with whether it is a markup token."""
        if not (isinstance(quoted, Mapping) and all(isinstance(x, list) for x in quoted.values())):
            raise TypeError(
                f"a message's {QUOTED!r} must map spellings to lists of flags, got {quoted!r:.80}"
            )
        matches: dict[str, list[re.Match[str]]] = {}
        for match in self._markup.finditer(text):
            matches.setdefault(match[0], []).append(match)
        spans = []
        for spelling, found in matches.items():
            flags = quoted.get(spelling, [False] * len(found))
            if len(flags) == len(found):  # Or an edit has left no telling which is which.
                spans += [x.span() for x, is_text in zip(found, flags, strict=True) if not is_text]
        done = 0
        for start, end in sorted(spans):
            yield text[done:start], False
            yield text[start:end], True
            done = end
        yield text[done:], False


def _is_markup(spelling: str, template: str) -> bool:
    is_html = _HTML.fullmatch(spelling) and spelling not in template
    return bool(re.fullmatch(r"<.+>|\[.+\]", spelling) and not is_html)


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def _like(
    token: tokenizers.AddedToken, content: str, special: bool = False
) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(
        content,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        normalized=token.normalized,
        special=special,
    )
