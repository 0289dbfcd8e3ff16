"""The frontend's routes that run the model. Pure."""

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
GENERATING = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)
