"""`echo` and `prompt_logprobs`, which the frontend leaves out of most of its answers."""
