"""Running a model: `Llama`, prompts, the cache, prefill and generation."""
