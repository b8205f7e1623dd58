"""A model for lm-evaluation-harness. Importing this registers it as "anchor-jax"."""

import functools
import hashlib
import warnings
from typing import Any

from anchor_jax.evaluation.retrieval import Answerer
from anchor_jax.models import Calibration, Llama, Tokenizer
from anchor_jax.models import tokenizer as tokenizing
from anchor_jax.models.decoder.llama import checked_dtype
from anchor_jax.models.runtime.generation import Request
from anchor_jax.models.runtime.prompts import bucket
from anchor_jax.models.runtime.scoring import Scorer
from anchor_jax.selection.config import AnchorConfig
from anchor_jax.system import progress

try:
    from lm_eval import utils
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
except ModuleNotFoundError as error:
    raise ModuleNotFoundError('the harness is an extra: pip install ".[lm-eval]"') from error

_LENGTHS = ("max_gen_toks", "max_new_tokens", "max_tokens")
_SAMPLING = ("temperature", "top_p", "top_k", "repetition_penalty")


@register_model("anchor-jax")
class HarnessModel(TemplateLM):
    """Generation and both kinds of log-likelihood. Requests that start alike share that prefill.

        lm_eval.simple_evaluate(HarnessModel(model, tokenizer), tasks=["longbench"])

    A task's text is trusted, as by the harness's own models, since it may hold a chat format.

    Args:
        pretrained: A `Llama`; or a name or folder, which the keywords below then load.
        tokenizer: A `Tokenizer`, or a name or folder. The default is `pretrained`.
        dense: Prefills with dense attention.
        calibration: The path of a plan.
        settings: Those of `AnchorConfig`.
    """

    def __init__(
        self,
        pretrained: Llama | str,
        tokenizer: Tokenizer | str | None = None,
        *,
        dense: bool = False,
        calibration: str | None = None,
        dtype: str | None = None,
        bits: int | None = None,
        revision: str | None = None,
        template_variables: dict[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        for name in (
            "batch_size",
            "max_batch_size",
            "device",
        ):  # The harness gives every model these.
            settings.pop(name, None)
        if isinstance(pretrained, Llama):
            if tokenizer is None or any((calibration, dtype, bits, revision, settings)):
                raise ValueError(
                    "with a loaded model, give its tokenizer, and nothing that loads one"
                )
            model = pretrained
        elif calibration and settings:
            raise ValueError(f"{sorted(settings)} do not go with a calibration, which has its own")
        else:
            attention = Calibration.load(calibration) if calibration else AnchorConfig(**settings)
            # Named, the dtype is that of every product, so scores do not depend on the CPU.
            model = Llama.from_pretrained(
                pretrained, checked_dtype(dtype), attention, bits=bits, revision=revision
            )
        if not isinstance(tokenizer, Tokenizer):
            own = None if tokenizer else revision
            tokenizer = Tokenizer.from_pretrained(tokenizer or str(pretrained), revision=own)
        self._model = model.with_attention(None) if dense else model
        self._tokenizer, self._variables = tokenizer, template_variables or {}
        self.max_length, self._draws = model.config.max_position_embeddings, 0

    @property
    def eot_token_id(self) -> int:
        return tokenizing.end_of_text(self._tokenizer)

    @property
    def prefix_token_id(self) -> int:
        first = self._tokenizer._library.bos_token_id
        return self.eot_token_id if first is None else first

    @property
    def tokenizer_name(self) -> str:
        """The harness files its cached requests under this."""
        spelt = repr((self._tokenizer._library.chat_template, self._variables)).encode()
        return f"anchor-jax-{hashlib.sha256(spelt).hexdigest()[:16]}"

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        if not add_generation_prompt:  # The last message is the start of the answer.
            return self.apply_chat_template(chat_history[:-1]) + chat_history[-1]["content"]
        return tokenizing.render(self._tokenizer, chat_history, self._variables)

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        return self._tokenizer.encode(
            string, special_tokens=add_special_tokens is not False, trusted=True
        )

    def _loglikelihood_tokens(self, requests: Any, **_: Any) -> list[tuple[float, bool]]:
        scorer, found = Scorer(self._model), {}
        order = sorted(range(len(requests)), key=lambda i: requests[i][1])
        for i in progress.bar(order, "Scoring"):
            texts, context, continuation = requests[i]
            score = scorer.score(self._fitted(context, len(continuation) - 1), continuation)
            found[i] = float(score.logprobs.sum(dtype=float)), score.is_greedy
            if texts is not None:
                self.cache_hook.add_partial("loglikelihood", texts, found[i])
        return [found[i] for i in range(len(requests))]

    def loglikelihood_rolling(self, requests: Any, disable_tqdm: bool = False) -> list[float]:
        def total(text: str) -> float:
            tokens = self.tok_encode(text)
            windows = utils.get_rolling_token_windows(
                tokens, self.prefix_token_id, self.max_length, 1
            )
            scores = (Scorer(self._model).score(*utils.make_disjoint_window(x)) for x in windows)
            found = sum(float(x.logprobs.sum(dtype=float)) for x in scores)
            self.cache_hook.add_partial("loglikelihood_rolling", (text,), found)
            return found

        return [total(*x.args) for x in progress.bar(requests, "Scoring")]

    def generate_until(self, requests: Any, disable_tqdm: bool = False) -> list[str]:
        asked = [self._request(x.args[1]) for x in requests]
        prompts = [
            self._fitted(
                self.tok_encode(x.args[0]) or [self.prefix_token_id], request.max_new_tokens
            )
            for x, request in zip(requests, asked, strict=True)
        ]
        # Those of one capacity share an answerer, and so a cache and its compiles.
        sizes = [bucket(len(x) + y.max_new_tokens) for x, y in zip(prompts, asked, strict=True)]
        answerer, found = functools.lru_cache(1)(functools.partial(Answerer, self._model)), {}
        order = sorted(range(len(prompts)), key=lambda i: (sizes[i], prompts[i]))
        for i in progress.bar(order, "Generating"):
            (found[i],) = answerer(sizes[i])(prompts[i], asked[i]).texts
            self.cache_hook.add_partial("generate_until", requests[i].args, found[i])
        return [found[i] for i in range(len(prompts))]

    def _request(self, given: dict[str, Any]) -> Request:
        if unknown := sorted(given.keys() - {"until", "do_sample", *_LENGTHS, *_SAMPLING}):
            raise ValueError(f"the task's generation_kwargs {unknown} are not supported")
        options = {name: given[name] for name in _SAMPLING if name in given}
        if not given.get("do_sample", options.get("temperature", 0) > 0):
            options["temperature"] = 0
        options.setdefault("temperature", 1)
        until, self._draws = given.get("until") or [], self._draws + 1
        return Request.checked(
            self._model,
            self._tokenizer,
            max_new_tokens=next((int(given[x]) for x in _LENGTHS if x in given), 256),
            stop_strings=filter(None, [until] if isinstance(until, str) else until),
            seed=self._draws,
            **options,
        )

    def _fitted(self, tokens: list[int], after: int) -> list[int]:
        """Cut from the left, as the harness's own models do."""
        if (room := self.max_length - after) < 1:
            raise ValueError(f"{after:,} tokens of answer fill the context of {self.max_length:,}")
        if len(tokens) > room:
            message = f"some prompts lose their start, to fit the context of {self.max_length:,}"
            warnings.warn(message, stacklevel=1)
        return tokens[-room:]
