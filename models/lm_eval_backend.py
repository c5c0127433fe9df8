"""A decoder as a back end of EleutherAI's lm-eval. It follows the rules of lm-eval's own Hugging Face back end."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from torch import nn

from modelzoo import console
from modelzoo.common.data.chat_template import ChatError, ChatTemplate
from modelzoo.common.pytorch.generation_config import GENERATION_CONFIG, GenerationConfig
from modelzoo.common.pytorch.language_model import LanguageModel
from modelzoo.errors import InputError, count
from modelzoo.models.batched import Ids, batches_by_length, continue_prompts, score_endings
from modelzoo.models.writing import Writer

MAX_NEW_TOKENS = 256  # for a task that states none, as in lm-eval


class Backend(TemplateLM):
    """Answers lm-eval's three kinds of request, in batches of up to `batch_size` texts of similar length.

    A text that is longer than `max_length`, by default the model's context, loses its start.
    """

    def __init__(
        self, model: nn.Module, assets: Mapping[str, str], name: str, batch_size: int, max_length: int | None
    ) -> None:
        super().__init__()
        if not isinstance(model, LanguageModel):
            raise InputError(
                f"{name} is a {type(model).__name__}, and lm-eval needs a decoder: one of ours, or a subclass of "
                "LanguageModel. For other models, use --mode eval."
            )
        context = model.config.max_position_embeddings
        if max_length is not None and max_length > context:
            raise InputError(f"--max_length is {max_length}, but {name} has only {context} positions. Lower it.")
        self.model, self.name, self.batch_size, self.max_length = model, name, batch_size, max_length or context
        self._writer = Writer(model, assets, name)
        self._tokenizer = self._writer.tokenizer
        self._template = ChatTemplate(self._tokenizer)

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.id_of("eos")

    @property
    def prefix_token_id(self) -> int:
        """What a text without a context follows."""
        start = self._tokenizer.roles.get("bos")
        return self.eot_token_id if start is None else start

    @property
    def tokenizer_name(self) -> str:
        return self.name.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids = self._writer.encode(string)
        if max(ids, default=0) >= self.model.config.vocab_size:
            raise InputError(
                f"The tokenizer gives {string[:60]!r} the id {max(ids)}, and {self.name} has only "
                f"{self.model.config.vocab_size} tokens. Name the tokenizer that it was trained with in --tokenizer."
            )
        return ids if add_special_tokens is False else self._tokenizer.with_start(ids)

    @property
    def has_chat_template(self) -> bool:
        return not self._template.is_fallback

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without the generation prompt, the last turn is the start of a reply, and is left open."""
        try:
            text = self._template.render(chat_history, add_generation_prompt)
        except ChatError as error:
            raise InputError(f"In {self.name}, {error} Leave out --system or --chat.") from error
        if add_generation_prompt:
            return text
        last = chat_history[-1]["content"]
        last = last if last in text else last.strip()  # a template may trim it
        return text[: text.rindex(last) + len(last)]

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        """As in lm-eval, but without its progress bar, since we show our own."""
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(self, requests: Sequence[tuple[Any, Ids, Ids]], **_: Any) -> list[tuple[float, bool]]:
        # Choices of one token all have the same input, which is run once.
        askers: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for index, (texts, context, continuation) in enumerate(requests):
            if not 0 < len(continuation) <= self.max_length:
                raise InputError(
                    f"The continuation {texts[1][:60]!r} has {count(len(continuation), 'token')} of its own, and must "
                    f"have from 1 to {self.max_length}. Mend the task, or use a model with a longer context."
                )
            whole = [*(context or [self.prefix_token_id]), *continuation]
            askers[tuple(whole[:-1][-self.max_length :])].append(index)
        self._warn_of_cuts(sum(len(context) + len(rest) - 1 > self.max_length for _, context, rest in requests))

        inputs = list(askers)
        answers: dict[int, tuple[float, bool]] = {}
        with console.progress("Scoring", len(requests), lines=True) as report:
            for rows in batches_by_length([len(ids) for ids in inputs], self.batch_size):
                batch = [inputs[row] for row in rows]
                endings = [[requests[index][2] for index in askers[ids]] for ids in batch]
                for ids, scores in zip(batch, score_endings(self.model, batch, endings), strict=True):
                    answers.update(zip(askers[ids], scores, strict=True))
                report(len(answers))
        return [answers[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        """The log-probability of each whole text, in windows that score every token once."""
        windows, owners = [], []
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in utils.get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, context_len=1):
                context, continuation = utils.make_disjoint_window(window)
                windows.append((None, context, continuation))
                owners.append(index)
        totals = [0.0] * len(requests)
        for index, (log_probability, _) in zip(owners, self._loglikelihood_tokens(windows), strict=True):
            totals[index] += log_probability
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        by_options: dict[str, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            by_options[repr(request.args[1])].append(index)
        texts: dict[int, str] = {}
        for indices in by_options.values():
            contexts = [requests[index].args[0] for index in indices]
            texts.update(zip(indices, self._generate(contexts, requests[indices[0]].args[1]), strict=True))
        return [texts[index] for index in range(len(requests))]

    def _generate(self, contexts: list[str], task_options: dict[str, Any]) -> list[str]:
        options = dict(normalize_gen_kwargs(task_options, MAX_NEW_TOKENS))
        stops, max_new_tokens = [text for text in options.pop("until") if text], options.pop("max_gen_toks")
        settings = self._generation_settings(options)
        stop_ids = [*settings.stop_ids(None), self.eot_token_id]
        if (room := self.max_length - max_new_tokens) < 1:
            raise InputError(
                f"The task writes up to {max_new_tokens} tokens, which leaves no room for a prompt in a context of "
                f"{self.max_length}. Lower its generation_kwargs.max_gen_toks."
            )
        prompts = [self.tok_encode(text) or [self.prefix_token_id] for text in contexts]
        self._warn_of_cuts(sum(len(ids) > room for ids in prompts))
        prompts = [ids[-room:] for ids in prompts]

        def has_ended(ids: Ids) -> bool:
            text = self._tokenizer.decode(ids)
            return any(stop in text for stop in stops)

        texts: dict[int, str] = {}
        with console.progress("Generating", len(prompts), lines=True) as report:
            for rows in batches_by_length([len(ids) + max_new_tokens for ids in prompts], self.batch_size):
                batch = [prompts[row] for row in rows]
                written = continue_prompts(self.model, batch, max_new_tokens, settings, stop_ids, has_ended)
                for row, ids in zip(rows, written, strict=True):
                    texts[row] = postprocess_generated_text(self._tokenizer.decode(ids, special=False), stops, None)
                report(len(texts))
        return [texts[row] for row in range(len(prompts))]

    def _generation_settings(self, options: dict[str, Any]) -> GenerationConfig:
        """The model's own settings, with the task's over them."""
        if "max_length" in options:
            raise InputError("A task's generation_kwargs has max_length, which counts padding. Use max_gen_toks.")
        stated = self._writer.generation.model_dump(exclude_unset=True) | options
        settings = GenerationConfig.from_assets({GENERATION_CONFIG: json.dumps(stated)}, f"{self.name} or the task")
        if unsupported := settings.unsupported(samples=bool(settings.do_sample)):
            raise InputError(
                f"The task or {self.name} asks for {', '.join(unsupported)}, which is unsupported. "
                "Switch it off in the task's generation_kwargs."
            )
        return settings

    def _warn_of_cuts(self, number: int) -> None:
        if number:
            console.log.warning("The start is cut from %s, to fit %s tokens.", count(number, "text"), self.max_length)
