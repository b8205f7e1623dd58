"""A model for lm-evaluation-harness. Importing this registers it as "anchor-jax"."""

import hashlib
import math
import os
import types
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jinja2

try:
    from lm_eval import utils
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import configure_pad_token, has_bos_prefix, normalize_gen_kwargs
except ModuleNotFoundError as error:
    raise ModuleNotFoundError('the harness is an extra: pip install ".[lm-eval]"') from error

from anchor_jax.evaluation import harness_generation, harness_loading, harness_tasks
from anchor_jax.evaluation.answerer import Answerer, capacity_for
from anchor_jax.evaluation.harness_generation import Ending
from anchor_jax.evaluation.harness_loading import Checkpoint, LibraryTokenizer
from anchor_jax.models import Llama, Tokenizer
from anchor_jax.models.config import token_ids
from anchor_jax.models.runtime import generation_config as generating
from anchor_jax.models.runtime import prompts
from anchor_jax.models.runtime.answer import checked_stops
from anchor_jax.models.runtime.request import Request
from anchor_jax.models.runtime.scoring import Scorer
from anchor_jax.system import progress

__all__ = ["HarnessModel"]

_NAME = "anchor-jax"

type _Pair = tuple[tuple[str, str], list[int], list[int]]  # Two texts, and the tokens of each.


class _Question(NamedTuple):
    prompt: list[int]
    request: Request
    ending: Ending


@register_model(_NAME)
class HarnessModel(TemplateLM):
    """The harness's transformers model, `HFLM`, on a `Llama`. No request's result moves another's.

        lm_eval.simple_evaluate(HarnessModel("Qwen/Qwen3-8B"), tasks=["longbench"])

    The arguments that `HFLM` has mean what they mean there. A task's text is trusted, since it may
    hold a chat format.

    Args:
        pretrained: A name or folder; or a `Llama`, which takes no argument that loads one.
        tokenizer: A name, a folder or a loaded one. The default is `pretrained`.
        dense: Prefills with dense attention.
        seed: Of the sampling.
        generation_config: Entries in place of those of the checkpoint's `generation_config.json`.
        template_variables: For the chat template, as `chat_template_args` are.
        arguments: `dtype` and the rest of `HFLM`'s; `bits`; and the settings of `AnchorConfig`,
            or the path of a `calibration`.
    """

    max_gen_toks = 256

    def __init__(
        self,
        pretrained: Llama | str | os.PathLike[str],
        tokenizer: Tokenizer | LibraryTokenizer | str | os.PathLike[str] | None = None,
        *,
        revision: str | None = "main",
        subfolder: str = "",
        max_length: int | None = None,
        truncation: bool | None = False,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: Mapping[str, object] | None = None,
        template_variables: Mapping[str, object] | None = None,
        generation_config: Mapping[str, Any] | None = None,
        dense: bool = False,
        seed: int = 0,
        **arguments: object,
    ) -> None:
        super().__init__()
        loading = harness_loading.loading_arguments(arguments)
        if isinstance(pretrained, Llama) and tokenizer is None:
            raise ValueError("with a loaded model, give its tokenizer")
        if isinstance(pretrained, Llama) and loading:
            raise ValueError(f"{sorted(loading)} load a model, and pretrained is loaded already")
        if enable_thinking and think_end_token is None:
            raise ValueError('enable_thinking=True needs a think_end_token, such as "</think>"')
        if not isinstance(generation_config, Mapping | None):
            raise TypeError(f"generation_config must be a dict, got {type(generation_config)}")
        if max_length is not None:
            prompts.check_count("max_length", max_length)

        self.revision = str(revision or "main")  # The harness reads "123" as a number.
        self.truncation = truncation
        self.add_bos_token = add_bos_token
        self._prefix_token_id = prefix_token_id
        self._seed = seed
        is_id = isinstance(think_end_token, str) and think_end_token.isdigit()
        self.think_end_token = int(str(think_end_token)) if is_id else think_end_token
        self.enable_thinking = enable_thinking
        self.chat_template_args = {**(template_variables or {}), **(chat_template_args or {})}
        if enable_thinking is not None:
            self.chat_template_args["enable_thinking"] = enable_thinking

        # The weights come last, so that a mistake costs no download of them.
        own = self._find(pretrained, subfolder, "config.json")
        other = self._find(tokenizer, subfolder, "tokenizer.json")
        origin = other or own
        if origin and (other or tokenizer is None):
            self.tokenizer = harness_loading.load_tokenizer(origin, add_bos_token)
        else:
            self.tokenizer = harness_loading.copy_tokenizer(tokenizer)
        configure_pad_token(self.tokenizer)
        self._tokenizer_origin = origin.name if origin else _NAME
        harness_tasks.lend_tokenizer(self._tokenizer_origin, self.tokenizer)

        if isinstance(pretrained, Llama):
            model = pretrained
        elif own:
            model = harness_loading.load_model(own.source, loading)
        else:
            raise TypeError(f"pretrained must be a name, a folder or a Llama, got {pretrained!r}")
        self.model = model.with_attention(None) if dense else model
        self.max_length = max_length or model.config.max_position_embeddings
        known = model._generation.fields if generation_config is None else generation_config
        self._fields: dict[str, Any] = dict(
            {"eos_token_id": model.config.stop_tokens} if known is None else known
        )
        self._commit = own.commit if own else ""
        # The harness files its results under this name.
        self.config = types.SimpleNamespace(_name_or_path=own.name if own else _NAME)

    def _find(self, given: object, subfolder: str, main_file: str) -> Checkpoint | None:
        """None for what is loaded already."""
        if not isinstance(given, str | os.PathLike):
            return None
        return Checkpoint.find(os.fspath(given), self.revision, subfolder or "", main_file)

    # What the harness reads to name and cache its results.

    @property
    def tokenizer_name(self) -> str:
        """Rendered requests are cached under this, so it covers all that renders them."""
        rendering = (
            self.tokenizer.chat_template,
            self.tokenizer.special_tokens_map,
            self.chat_template_args,
        )
        digest = hashlib.sha256(repr(rendering).encode()).hexdigest()[:16]
        return f"{self._tokenizer_origin.replace('/', '__')}-{digest}"

    def get_model_info(self) -> dict[str, object]:
        config = self.model.config
        return {
            "model_num_parameters": sum(
                math.prod(tensor.full_shape(config)) for tensor in config.weights.values()
            ),
            "model_dtype": self.model.dtype.name,
            "model_revision": self.revision,
            "model_sha": self._commit,
            "model_bits": self.model.bits,
            "model_attention": str(self.model.attention or "dense"),
        }

    # Text and tokens.

    @property
    def eot_token_id(self) -> int:
        if self.tokenizer.eos_token_id is None:
            raise ValueError("this checkpoint's tokenizer_config.json has no eos_token")
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        choices = (self._prefix_token_id, self.tokenizer.bos_token_id)
        return next((token for token in choices if token is not None), self.eot_token_id)

    def tok_encode(
        self,
        string: str,
        add_special_tokens: bool | None = None,
        left_truncate_len: int | None = None,
        **_: object,
    ) -> list[int]:
        if add_special_tokens is None:
            start = self.tokenizer.decode(self.prefix_token_id)
            add_special_tokens = self._adds_special_tokens(string, start)
        tokens = self.tokenizer.encode(string, add_special_tokens=add_special_tokens)
        return tokens[-left_truncate_len:] if left_truncate_len else tokens

    def tok_decode(self, tokens: int | list[int], skip_special_tokens: bool = True) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)

    def _adds_special_tokens(self, text: str, start: str | None) -> bool:
        return self.add_bos_token in (None, True) and not has_bos_prefix(text, start)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """With no generation prompt, the last message is the start of the answer."""

        def render(messages: list[dict[str, str]]) -> str:
            return self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
                **self.chat_template_args,
            )

        try:
            return render(chat_history)
        except jinja2.TemplateError as error:
            others = [message for message in chat_history if message["role"] != "system"]
            if others == chat_history:
                raise ValueError(f"the checkpoint's chat template failed: {error}") from error
            warnings.warn(f"the system message is left out, as by HFLM: {error}", stacklevel=1)
            return self.apply_chat_template(others, add_generation_prompt)

    def _fitted(self, tokens: list[int], after: int) -> list[int]:
        """Cut from the left, to leave room for `after` more."""
        if (room := self.max_length - after) < 1:
            raise ValueError(f"{after:,} tokens of answer fill max_length, {self.max_length:,}")
        if len(tokens) > room:
            message = f"some prompts lose their start, to fit max_length, {self.max_length:,}"
            warnings.warn(message, stacklevel=1)
        prompts.check_fits(self.model.config, min(len(tokens), room) + after)
        return tokens[-room:]

    # Log-likelihoods.

    def loglikelihood(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        if self.enable_thinking:
            raise ValueError("enable_thinking=True is only for tasks that generate")
        for context, continuation in (request.args for request in requests):
            if not context and not self.tok_encode(continuation, add_special_tokens=False):
                raise ValueError(_nothing_to_score(context, continuation))
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(self, requests: list[_Pair], **_: object) -> list[tuple[float, bool]]:
        pairs = []
        for texts, context, continuation in requests:
            if not continuation:
                raise ValueError(_nothing_to_score(*texts))
            if not context:
                raise ValueError(f"the context {texts[0]!r} has no token; give text, or none")
            pairs.append((self._fitted(context, len(continuation) - 1), continuation))

        scorer = Scorer(self.model)
        found = {}
        alike_together = sorted(range(len(pairs)), key=pairs.__getitem__)
        for i in progress.bar(alike_together, "Scoring"):
            score = scorer.score(*pairs[i])
            found[i] = float(score.logprobs.sum(dtype=float)), score.is_greedy
            self.cache_hook.add_partial("loglikelihood", requests[i][0], found[i])
        return [found[i] for i in range(len(pairs))]

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        found = []
        for request in progress.bar(requests, "Scoring"):
            found.append(self._whole_text(*request.args))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, found[-1])
        return found

    def _whole_text(self, text: str) -> float:
        tokens = self.tok_encode(text)
        # The windows put the prefix token first. `HFLM` keeps this one too, and scores it.
        if tokens[:1] == [self.tokenizer.bos_token_id]:
            del tokens[0]
        windows = utils.get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1)
        scores = (Scorer(self.model).score(*utils.make_disjoint_window(x)) for x in windows)
        return math.fsum(score.logprobs.sum(dtype=float) for score in scores)

    # Generation.

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        seeds = harness_generation.seeds(requests, self._seed)
        questions = [
            self._question(request, seed) for request, seed in zip(requests, seeds, strict=True)
        ]
        places = [(capacity_for(self.model, x.prompt, x.request), x.prompt) for x in questions]

        answerer = Answerer(self.model)
        found = {}
        alike_together = sorted(range(len(questions)), key=places.__getitem__)
        for i in progress.bar(alike_together, "Generating"):
            prompt, request, ending = questions[i]
            found[i] = ending.text(token for (token,) in answerer.stream(prompt, request))
            self.cache_hook.add_partial("generate_until", requests[i].args, found[i])
        return [found[i] for i in range(len(questions))]

    def _question(self, asked: Instance, seed: int) -> _Question:
        context, generation_kwargs = asked.args
        task = dict(normalize_gen_kwargs(generation_kwargs, self.max_gen_toks))
        until, max_gen_toks = task.pop("until"), task.pop("max_gen_toks")
        if unknown := sorted(task.keys() - generating.FIELDS):
            raise ValueError(f"the task's generation_kwargs {unknown} are not supported")
        if "top_k" in task:
            task["top_k"] = task["top_k"] or 0  # None turns it off, and the default is 50.
        entries: dict[str, Any] = {**self._fields, "max_length": None, **task}
        fields = generating.fields_of(entries)
        generating.check_supported(fields, "the task, or the checkpoint's generation config,")

        tokens = self.tokenizer.encode(
            context,
            add_special_tokens=self._adds_special_tokens(context, self.tokenizer.bos_token),
            truncation=self.truncation,
        )
        prompt = self._fitted(tokens or [self.prefix_token_id], max_gen_toks)
        request = Request.checked(
            self.model,
            None,
            max_new_tokens=harness_generation.max_new_tokens(fields, max_gen_toks, len(prompt)),
            stop_tokens=(),
            labels=False,  # A task says how its answers end, and gets what transformers would give.
            seed=seed,
            **generating.sampling_of(fields),
        )
        stops = [stop for stop in until if stop is not None]
        stops += checked_stops(fields.get("stop_strings", ()))
        stops.append(self.tok_decode(self.eot_token_id, skip_special_tokens=False))
        stop_tokens = token_ids(fields.get("eos_token_id"))
        ending = Ending(self.tokenizer, stop_tokens, stops, self.think_end_token)
        return _Question(prompt, request, ending)


def _nothing_to_score(context: str, continuation: str) -> str:
    return (
        f"the continuation {continuation!r} adds no token to the context that ends with "
        f"{context[-40:]!r}, so there is nothing to score; end the context where a token ends, "
        "as before a space"
    )
