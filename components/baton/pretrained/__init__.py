"""What a Hugging Face folder says about text: its tokenizer, chat templates and end tokens."""
