"""The decoder-only transformer that Llama, Mistral, Qwen2 and Qwen3 share."""
